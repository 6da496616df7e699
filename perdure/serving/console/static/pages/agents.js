// The agents and workflows: what they can do, starting one, and pausing them.
import { call, items } from "../lib/api.js";
import { fill, h, keyed } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { newId } from "../lib/ids.js";
import { watch } from "../lib/watch.js";
import { dialog } from "../parts/dialog.js";
import { action } from "../parts/feedback.js";
import { inputForm } from "../parts/input-form.js";
import { badge, empty, heading, link, notice } from "../parts/widgets.js";

const APPROVALS = { always: "gated", sometimes: "conditional" };

const tool = ({ name, effect, approval, description }) =>
  h("li", null,
    h("div.row", null,
      h("code.text", null, name),
      h("span.row.push", null, APPROVALS[approval] && badge(APPROVALS[approval]), effect && badge(effect))),
    description && h("p.muted.text", null, description));

async function start(agent) {
  const form = inputForm(agent);
  // Sending it again after a lost reply then gives the same run.
  const id = `run_${newId()}`;
  const isStarted = await dialog({
    title: `Start ${agent.name}`,
    body: [agent.description && h("p.muted.text", null, agent.description), form.node],
    verb: "Start",
    submit: () => call("runs.start", { agent: agent.name, id, input: form.read() }),
  });
  if (isStarted) location.hash = link("run", { id });
}

/** The button that pauses or unpauses one agent or, with null, all of the tenant's. */
function pauseButton(agent, isPaused, refresh) {
  const all = agent ? "" : " all";
  const pause = () =>
    dialog({
      title: `Pause ${agent ?? "every agent"}?`,
      body: h("p.muted", null, "Calls in flight finish. Then runs wait, new ones too, until you unpause."),
      verb: "Pause",
      submit: () => call("pauses.pause", { agent }),
    });
  const work = isPaused ? () => call("pauses.unpause", { agent }) : pause;
  return action(isPaused ? `Unpause${all}` : `Pause${all}`, () => work().then(refresh));
}

function stateOf({ workers, health = {} }, pauses) {
  if (pauses.length) return "paused";
  if (workers === 0) return "unserved";
  if (Object.values(health).some(({ ok }) => !ok)) return "unhealthy";
  return workers ? "healthy" : null;
}

/** `pauses` are those that cover the agent, or null for a caller who may not pause. */
function card(agent, pauses, refresh) {
  const { name, kind, description, tools = [], models = [], health = {}, workers } = agent;
  const state = stateOf(agent, pauses ?? []);
  const about = [kind, ...models, workers > 0 && plural(workers, "worker")].filter(Boolean).join(" · ");
  const takesText = kind === "agent" && agent.input_schema?.type === "string";
  const isOwn = (pause) => pause.agent === name && pause.tenant;
  return [
    h("div", null,
      h("div.row", null, h("h2", null, name), state && h("span.push", null, badge(state))),
      h("small.muted", null, about)),
    description && h("p.text", null, description),
    Object.entries(health).map(([augment, { ok, detail }]) => !ok && notice(`${augment}: ${detail}`)),
    h("div.row", null,
      (takesText || !kind) && h("a.button", { href: link("chat", { agent: name }) }, "Chat"),
      !takesText && action("Start", () => start(agent)),
      h("a.button", { href: link("runs", { agent: name }) }, "Runs"),
      pauses && pauseButton(name, pauses.some(isOwn), refresh)),
    tools.length > 0 && h("ul.tools", { "aria-label": "Tools" }, tools.map(tool)),
  ];
}

function pauseNotice({ agent, tenant }) {
  const what = agent ? `The agent ${agent}` : "Every agent";
  if (!tenant) return notice(`${what} is paused in all tenants. perdure unpause lifts that.`, "warn");
  return !agent && notice("Every agent is paused.", "warn");
}

export function agents(page) {
  const cards = h("div.cards.agents");
  const notices = h("div.contents");
  const controls = h("span");
  const isOwner = page.me.trust === "owner";
  const load = () => Promise.all([items("agents.list"), isOwner ? items("pauses.list") : null]);

  const refresh = watch(page, load, ([found, pauses]) => {
    function draw(node, agent) {
      const covering = pauses?.filter((pause) => (pause.agent ?? agent.name) === agent.name);
      return fill(node, card(agent, covering, refresh));
    }
    const create = (agent) => draw(h("article.card.padded.stack", { "aria-label": agent.name }), agent);
    keyed(cards, found, (agent) => agent.name, create, draw);
    const none = empty("agents", "No agents", "This gateway serves none that you may use.");
    fill(notices, pauses?.map(pauseNotice), !found.length && h("div.card", null, none));
    fill(controls, pauses && pauseButton(null, pauses.some((each) => each.tenant && !each.agent), refresh));
  });

  return [heading("Agents", "What this gateway can run, and with which tools.", controls), notices, cards];
}
