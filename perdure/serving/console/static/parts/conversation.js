// One thread: its history, the answer as it is written, its requests, and the box to type in.
import { call, items, isProvisional, stream } from "../lib/api.js";
import { fill, h, keyed } from "../lib/dom.js";
import { markdown } from "../lib/markdown.js";
import { batched, watch } from "../lib/watch.js";
import { action } from "./feedback.js";
import { message } from "./message.js";
import { requestList } from "./requests.js";
import { badge, empty, ended, runLink } from "./widgets.js";

const HISTORY = 200;

async function load(agent, thread) {
  const recent = await items("runs.list", { agent, thread, limit: 20 });
  const current = recent.findLast((run) => !ended(run)) ?? recent[0];
  const run = current && (await call("runs.get", { id: current.id }));
  return { run, messages: await items("threads.history", { agent, thread, limit: HISTORY }) };
}

function composer(agent, start, stop) {
  const box = h("textarea", { rows: 1, placeholder: `Message ${agent}`, "aria-label": "Message" });
  // Sending the same text again after a failure reuses the id, so that a lost reply cannot start two runs.
  let draft = {};
  const send = action("Send", async () => {
    const input = box.value;
    if (!input.trim()) return;
    if (draft.input !== input) draft = { input, id: `run_${newId()}` };
    await start(draft);
    draft = {};
    if (box.value.startsWith(input)) box.value = box.value.slice(input.length);
    box.focus();
  }, "primary");
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.click();
  });
  return h("div.composer", null, box, stop, send);
}

export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export function conversation(page, agent, thread, started) {
  const [log, live] = [h("div.stack", { role: "log" }), h("div")];
  const requests = requestList({ changed: () => refresh() });
  const status = h("div.row.muted");
  const scroller = h("div.scroller.stack", { tabindex: 0, "aria-label": "Conversation" }, log, live, requests.node, status);
  let followed = null;
  let writing = "";
  const stop = Object.assign(action("Stop", () => call("runs.cancel", { id: followed }), "danger"), { hidden: true });

  function stayAtEnd(draw) {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    draw();
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  const drawLive = () => stayAtEnd(() => fill(live, writing && markdown(writing)));
  const drawLiveSoon = batched(drawLive, 30);
  const refreshSoon = batched(() => refresh());

  async function follow(id) {
    followed = id;
    for await (const { run_id: source, kind, data } of stream(id, page.signal)) {
      if (source === id && kind.startsWith("text.")) {
        writing = kind === "text.delta" ? writing + data.text : "";
        drawLiveSoon();
      } else if (source === id && writing && /^model\./.test(kind)) {
        // The live text stays until the history has it.
        await refresh();
        writing = "";
        drawLive();
      } else if (!isProvisional(kind)) refreshSoon();
    }
    followed = null;
    refreshSoon();
  }

  const refresh = watch(page, () => load(agent, thread), ({ run, messages }) => stayAtEnd(() => {
    keyed(log, messages, (item) => item.id, message);
    requests.show(run?.requests ?? []);
    if (!run) fill(log, empty("chat", `Talk to ${agent}`, "The thread is kept, so you can leave and come back."));
    fill(status, run && [run.status !== "completed" && [badge(run.status), !run.requests.length && h("span.text", null, run.reason)],
      h("small", null, runLink(run.id, "Timeline"))]);
    stop.hidden = !run || ended(run);
    if (!stop.hidden && !followed) follow(run.id).catch(page.report);
    page.recount();
  }));

  async function start(draft) {
    const { id } = await call("runs.start", { agent, thread, ...draft });
    if (!followed) follow(id).catch(page.report);
    scroller.scrollTop = scroller.scrollHeight;
    started();
    refresh();
  }

  return h("div.conversation", null, scroller, composer(agent, start, stop));
}
