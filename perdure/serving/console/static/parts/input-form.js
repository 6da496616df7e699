// The form for an agent's input, from its row of `agents.list`.
import { h } from "../lib/dom.js";
import { schemaForm } from "./form.js";

/** Gives `{node, read}`. Of an agent that only a worker has, the input is text or JSON, or left empty. */
export function inputForm({ takes_input: takesInput, input_schema: schema }, value) {
  if (!takesInput) return { node: h("p.muted", null, "It takes no input."), read: () => null };
  const given = value ?? undefined;
  if (!Object.keys(schema ?? {}).length) {
    return schemaForm({ nullable: true, description: "Text or JSON." }, { label: "Input", value: given });
  }
  const isText = schema.type === "string" && !schema.format;
  return schemaForm(isText ? { ...schema, format: "textarea" } : schema, { label: "Input", value: given });
}
