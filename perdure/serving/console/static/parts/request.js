// The card on which a person settles an approval, a question or a doubt.
import { call, parseJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { text } from "../lib/format.js";
import { diff, isDiff } from "./diff.js";
import { action, toast } from "./feedback.js";
import { badge, fields, runLink, toneOf, when } from "./widgets.js";

const resolve = (outcome) => (id, extra) => call("requests.resolve", { id, outcome, ...extra });

/** The decisions that need no typing, and so can be made in bulk. */
export const DECISIONS = {
  approval: {
    Approve: (id, extra) => call("requests.approve", { id, ...extra }),
    Deny: (id, extra) => call("requests.deny", { id, ...extra }),
  },
  doubt: { "It happened": resolve("done"), "Run it again": resolve("retry"), "It failed": resolve("failed") },
};

const field = (label) => h("input", { placeholder: label, "aria-label": label });

function parse(source, what) {
  try {
    return parseJson(source);
  } catch (error) {
    throw new Error(`${what} must be JSON: ${error.message}`);
  }
}

function approval({ id, arguments: given }, button) {
  const { Approve, Deny } = DECISIONS.approval;
  const reason = field("Reason, if you deny");
  const editor = h("textarea.mono", { rows: 6, "aria-label": "Arguments", spellcheck: "false" }, text(given));
  const edits = () => (editor.value === text(given) ? {} : { arguments: parse(editor.value, "The arguments") });
  return [
    h("details", null, h("summary", null, "Edit the arguments"), editor),
    form(button("Approve", () => Approve(id, edits()), "primary"),
      button("Deny", () => Deny(id, { reason: reason.value }), "danger"), reason),
  ];
}

function doubt({ id }, button) {
  const result = field("Its result, if it happened");
  const extra = (label) => (label === "It happened" && result.value ? { result: result.value } : {});
  return [
    h("p.muted", null, "Check the other system first. Run it again only if this attempt can no longer take effect."),
    form(Object.entries(DECISIONS.doubt).map(([label, decide]) => button(label, () => decide(id, extra(label)))), result),
  ];
}

function question({ id, schema }, button) {
  const answer = (value) => call("requests.answer", { id, value });
  const choices = schema?.type === "boolean" ? [["Yes", true], ["No", false]] : schema?.enum?.map((v) => [text(v), v]);
  if (choices) return form(choices.map(([label, value]) => button(label, () => answer(value))));
  const plain = !schema || schema.type === "string" || !Object.keys(schema).length;
  const input = field(plain ? "Your answer" : `Your answer, as JSON (${schema.type ?? "see the schema"})`);
  const send = button("Answer", () => answer(plain ? input.value : parse(input.value, "The answer")), "primary");
  send.type = "submit";
  return [
    !plain && h("details", null, h("summary", null, "Schema"), h("pre", null, text(schema))),
    form(input, send),
  ];
}

const form = (...children) => h("form.row", { onsubmit: (event) => event.preventDefault() }, children);

export function requestCard(request, settled, { checkbox, viewed } = {}) {
  const { kind, tool, prompt, to, expires_at: expires } = request;
  const button = (label, decide, style) => action(label, async () => {
    await decide();
    toast(`The ${kind} is settled.`);
    await settled();
  }, style);
  const plan = kind === "approval" && isDiff(prompt);
  return h(`article.card.padded.stack.request.${toneOf(kind)}`, { "aria-label": `${kind} ${tool ?? ""}` },
    h("div.row", null, checkbox, h("h2", null, tool ?? "A question"), badge(kind),
      to && h("span.muted", null, `for ${to}`),
      expires && h("span.muted", null, "expires ", when(expires)),
      request.run_id !== viewed && h("span.push", null, runLink(request.run_id, "View run"))),
    plan ? diff(prompt) : prompt && h("p.text", null, prompt),
    !plan && Object.keys(request.arguments ?? {}).length > 0 && fields(request.arguments),
    request.can_settle
      ? { approval, doubt, question }[kind](request, button)
      : h("p.muted", null, `This waits for ${to ?? "an owner"}.`));
}
