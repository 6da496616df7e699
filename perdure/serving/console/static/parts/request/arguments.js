// A call's arguments as they will run, and the dialog in which they are edited.
import { call } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { fieldsOf } from "../../lib/edits.js";
import { text, unmasked } from "../../lib/format.js";
import { isSame, schemaLike } from "../../lib/schema.js";
import { dialog } from "../dialog.js";
import { schemaForm } from "../form.js";

function change({ value, was }) {
  if (was === undefined) return "added";
  return `${value === undefined ? "removed" : "edited"}, was ${text(was)}`;
}

/** The arguments with the edits in their place, each beside what it was. Nothing if there are none. */
export function argumentList(given, edits) {
  const rows = fieldsOf(given, edits).map((field) => [
    h("dt", null, unmasked(field.name)),
    h("dd", null,
      h("span.mono.text", null, field.value === "" ? '""' : unmasked(text(field.value))),
      field.isEdited && h("span.was.text", null, change(field))),
  ]);
  return rows.length > 0 && h("dl.values", null, rows);
}

/** Lets the person edit a request's arguments. Gives those that then differ from the request's own. */
export async function edited({ id, tool, arguments: given }, edits) {
  const { parameters } = await call("requests.get", { id });
  const schema = parameters?.properties ? parameters : schemaLike(given);
  // An edit replaces an argument and cannot remove one, so none that was given may be left empty.
  const required = [...(schema.required ?? []), ...Object.keys(given)];
  const form = schemaForm({ ...schema, required }, { value: { ...given, ...edits } });
  const original = (name) => (Object.hasOwn(given, name) ? given[name] : schema.properties[name]?.default);
  let result = edits;
  function submit() {
    const changes = Object.entries(form.read()).filter(([name, value]) => !isSame(value, original(name)));
    result = Object.fromEntries(changes);
  }
  const about = h("p.muted", null, "Nothing runs until you approve it.");
  await dialog({ title: `Edit ${tool}`, body: [about, form.node], verb: "Save", submit });
  return result;
}
