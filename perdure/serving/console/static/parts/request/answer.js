// The controls with which a question is answered: a button for each of a few choices, or else a form.
import { h } from "../../lib/dom.js";
import { choicesOf, simplified } from "../../lib/schema.js";
import { action } from "../feedback.js";
import { schemaForm } from "../form.js";

const MAX_BUTTONS = 6;

export function answerControls(schema, answer) {
  const plain = simplified(schema, schema);
  const choices = !plain.nullable && choicesOf(plain);
  if (choices && choices.length <= MAX_BUTTONS) {
    return h("div.row", null, choices.map(([label, value]) => action(label, () => answer(value))));
  }
  const isUntyped = !Object.keys(plain).length;
  const form = schemaForm(isUntyped ? { type: "string" } : schema, { label: "Your answer" });
  const send = Object.assign(action("Answer", () => answer(form.read()), "primary"), { type: "submit" });
  return h("form.stack.answer", { novalidate: true, onsubmit: (event) => event.preventDefault() },
    form.node,
    h("div.row", null, send));
}
