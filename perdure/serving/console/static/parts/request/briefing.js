// What led to a request: its run's input and conversation, read when the person asks for them.
import { call } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { text } from "../../lib/format.js";

const line = (who, words) => [h("dt", null, who), h("dd.text", { dir: "auto" }, words)];

function story({ request, agent, input, messages }) {
  const said = messages.map(({ role, text: words }) =>
    line(role === "user" ? "Message" : agent, words || "(an attachment)"));
  const startsWithInput = messages[0]?.role === "user" && messages[0].text === input;
  const lines = [
    input != null && !startsWithInput && [line("Input", text(input))],
    said,
    Object.entries(request.metadata ?? {}).map(([name, value]) => line(name, text(value))),
  ].filter(Boolean).flat();
  if (!lines.length) return h("p.muted", null, "The run was started with no input.");
  return h("dl.values", null, lines);
}

export function briefing({ id }) {
  const body = h("div");
  async function load() {
    if (!node.open || body.querySelector("dl")) return;
    try {
      fill(body, story(await call("requests.get", { id })));
    } catch (error) {
      fill(body, h("p.notice.bad", { role: "alert" }, `${error.message} Open this again to retry.`));
    }
  }
  const node = h("details.briefing", { ontoggle: load }, h("summary", null, "What led to this"), body);
  return node;
}
