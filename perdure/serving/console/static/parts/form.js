// A form made from a JSON Schema. Each field is `{node, read}`, and `read` gives undefined for no value.
import { fill, h, uniqueId } from "../lib/dom.js";
import { Mistake, choicesOf, isNumberOrText, isObject, isSame, simplified, valueFrom } from "../lib/schema.js";

/** Deeper objects are edited as JSON, which also ends a schema that refers to itself. */
const MAX_DEPTH = 3;

const EXAMPLES = {
  date: "2030-01-31",
  "date-time": "2030-01-31T09:00:00Z",
  time: "09:00",
  array: '["a", "b"]',
  object: '{"name": "value"}',
};

const titleOf = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");

function chooser(choices, value, mayBeEmpty) {
  const chosen = choices.findIndex(([, each]) => isSame(each, value));
  const control = h("select", null,
    (mayBeEmpty || chosen < 0) && h("option", { value: "" }, mayBeEmpty ? "None" : "Choose…"),
    choices.map(([label], index) => h("option", { value: label, selected: index === chosen }, label)));
  function parse() {
    const index = control.selectedIndex - (control.length - choices.length);
    if (index < 0) throw new Mistake("Choose one.");
    return choices[index][1];
  }
  return { control, parse };
}

function box(schema, value) {
  const isText = schema.type === "string" || isNumberOrText(schema);
  const isLine = isText || schema.type === "integer" || schema.type === "number";
  const asTyped = isText && typeof value === "string" ? value : JSON.stringify(value ?? undefined, null, 2);
  const isLong = schema.format === "textarea" || asTyped?.includes("\n") || asTyped?.length > 60;
  const placeholder = EXAMPLES[schema.format ?? schema.type];
  const control = isLine && !isLong
    ? h("input", { placeholder, autocomplete: "off" })
    : h(isLine ? "textarea" : "textarea.mono", { placeholder, rows: 3, spellcheck: String(isLine) });
  control.value = asTyped ?? "";
  return { control, parse: () => valueFrom(control.value, schema) };
}

function single(schema, { label, value, required }) {
  const choices = choicesOf(schema);
  const mayBeEmpty = !required || schema.nullable;
  const { control, parse } = choices ? chooser(choices, value, mayBeEmpty) : box(schema, value);
  const untouched = control.value;
  const hint = h("small.muted", { id: uniqueId(), hidden: !schema.description }, schema.description);
  const wrong = h("small.wrong", { id: uniqueId(), role: "alert", hidden: true });
  control.id = uniqueId();
  control.ariaRequired = String(!mayBeEmpty);
  control.setAttribute("aria-describedby", `${hint.id} ${wrong.id}`);

  function current() {
    // A control may not hold a value exactly, as with line endings, so one that is left alone keeps it.
    if (value !== undefined && control.value === untouched) return value;
    if (control.value !== "") return parse();
    if (schema.nullable && (required || value !== undefined)) return null;
    if (!required) return undefined;
    const needsText = !choices && (schema.type === "string" || !schema.type);
    if (needsText) throw new Mistake("Fill this in.");
    return parse();
  }

  function mark(message) {
    fill(wrong, message);
    wrong.hidden = !message;
    control.ariaInvalid = message ? "true" : null;
  }

  function read() {
    mark(null);
    try {
      return current();
    } catch (error) {
      if (!(error instanceof Mistake)) throw error;
      mark(error.message);
    }
  }

  return { node: h("div.field", null, h("label", { for: control.id }, label), control, hint, wrong), read };
}

function group(schema, { label, value, root, depth }) {
  const given = new Map(Object.entries(value ?? {}));
  const members = Object.entries(schema.properties).map(([name, member]) => {
    const required = schema.required?.includes(name);
    return [name, field(member, { name, value: given.get(name), required, root, depth: depth + 1 })];
  });
  function read() {
    // What the schema does not list is kept as it was.
    const found = new Map(given);
    for (const [name, member] of members) found.set(name, member.read());
    return Object.fromEntries([...found].filter(([, each]) => each !== undefined));
  }
  const nodes = members.map(([, member]) => member.node);
  if (!depth) return { node: h("div.stack", null, nodes), read };
  return { node: h("fieldset.stack", null, h("legend", null, label), nodes), read };
}

function field(given, options) {
  const schema = simplified(given, options.root);
  const label = options.label ?? schema.title ?? titleOf(options.name);
  const value = options.value === undefined ? schema.default : options.value;
  // An object that may be left out is one box, which can be left empty.
  const isWanted = isObject(value) || (options.required && !schema.nullable);
  // A model with aliases is shown under other names than its schema has.
  const isListed = (name) => options.depth === 0 || Object.hasOwn(schema.properties, name);
  const hasFields = schema.properties && Object.keys(value ?? {}).every(isListed);
  const isGroup = hasFields && isWanted && options.depth < MAX_DEPTH;
  return (isGroup ? group : single)(schema, { ...options, label, value });
}

/**
 * A form for one value, which starts as `value`. `label` names it, unless it is an object.
 * `read()` gives the value, or else marks the mistakes, puts the focus on the first, and throws.
 */
export function schemaForm(schema, { value, label = "Value" } = {}) {
  const whole = field(schema ?? {}, { label, value, required: true, root: schema, depth: 0 });
  function read() {
    const found = whole.read();
    const wrong = whole.node.querySelector("[aria-invalid]");
    if (!wrong) return found;
    wrong.focus();
    // The focus alone could leave its label or its mistake out of sight.
    wrong.scrollIntoView({ block: "center" });
    throw Object.assign(new Mistake("Correct the marked fields."), { shown: true });
  }
  return { node: whole.node, read };
}
