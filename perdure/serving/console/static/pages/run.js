import { call, isProvisional, stream } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, duration, tokens } from "../lib/format.js";
import { batched, watch } from "../lib/watch.js";
import { confirmed } from "../parts/dialog.js";
import { action } from "../parts/feedback.js";
import { requestList } from "../parts/requests.js";
import { drawTimeline } from "../parts/timeline.js";
import { badge, ended, heading, link, notice, runLink, tiles, toneOf, when } from "../parts/widgets.js";

function summary(state, page) {
  const { id, agent, thread, status } = state;
  const cancel = async () => {
    if (await confirmed("Cancel this run?", "Its children stop too. What it has done stays done.", "Cancel the run")) {
      await call("runs.cancel", { id });
    }
  };
  const resume = () => call("runs.resume", { id }).then(() => page.go({ resumed: Date.now() }));
  const seconds = ((ended(state) ? Date.parse(state.updated_at) : Date.now()) - Date.parse(state.created_at)) / 1000;
  return [
    heading([agent, " ", badge(status)],
      [h("span.mono.text", null, id), " · started ", when(state.created_at), state.parent && [" by ", runLink(state.parent, "its parent")]],
      !state.parent && h("a.button", { href: link("chat", { agent, thread }) }, "Open the thread"),
      ["failed", "blocked"].includes(status) && action("Resume", resume),
      !ended(state) && action("Cancel", cancel, "danger")),
    state.reason && !state.requests.length && notice(state.reason, toneOf(status)),
    tiles({
      Duration: duration(seconds),
      Tokens: tokens(state.usage),
      "Read from cache": tokens({ input_tokens: state.usage.cache_read_tokens }),
      Cost: cost(state.usage.cost),
    }),
  ];
}

/** Reads the logs of a run and of the children that it waits for, as the stream announces their events. */
function follow(id, page, changed) {
  const logs = new Map();
  const stale = new Set();
  let reading = Promise.resolve();
  async function read() {
    for (const run of stale) {
      stale.delete(run);
      const log = logs.get(run) ?? logs.set(run, []).get(run);
      const { items, next } = await call("runs.events", { id: run, after: log.at(-1)?.seq });
      log.push(...items);
      if (next) stale.add(run);
    }
    changed(logs);
  }
  const readSoon = batched(() => (reading = reading.then(read).catch(page.report)));
  (async () => {
    for await (const event of stream(id, page.signal)) {
      if (isProvisional(event.kind)) continue;
      stale.add(event.run_id);
      readSoon();
    }
  })().catch(page.report);
  return logs;
}

export function run(page) {
  const { id } = page.query;
  const top = h("div.stack");
  const requests = requestList({ changed: () => refresh(), viewed: id });
  const steps = h("div");
  const logs = follow(id, page, () => {
    drawTimeline(steps, logs, id);
    refresh();
  });
  const refresh = watch(page, () => call("runs.get", { id }), (state) => {
    fill(top, summary(state, page));
    requests.show(state.requests);
    drawTimeline(steps, logs, id);
    page.recount();
  });
  return [top, requests.node, h("section.card.timeline", null, h("h2", null, "Timeline"), steps)];
}
