// Reads JSON Schemas, and turns what a person has typed into a value that fits one.
import { parseJson, significantDigits } from "./api.js";

/** A mistake in one field, in words for the person who made it. */
export class Mistake extends Error {}

const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isNumber(value);

export const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

/** The schema with its `$ref` followed, and with "this or null" as `nullable`. */
export function simplified(schema, root) {
  if (!isObject(schema)) return {};
  const { $ref, anyOf, ...rest } = schema;
  if ($ref) {
    const target = $ref.split("/").slice(1).reduce((within, name) => within?.[name], root);
    // The target's title is the name of a class, which says less than the name of the field.
    return { ...simplified(target, {}), title: undefined, ...rest };
  }
  const others = anyOf?.filter((each) => each.type !== "null");
  if (others?.length === 1) return { ...simplified(others[0], root), ...rest, nullable: anyOf.length > 1 };
  if (others?.length < anyOf?.length) return { ...schema, nullable: true };
  return "const" in schema ? { ...schema, enum: [schema.const] } : schema;
}

/** A schema for values like this one, where the real one is not known. */
export function schemaLike(value) {
  if (typeof value === "string" || typeof value === "boolean") return { type: typeof value };
  if (isNumber(value)) return { type: "number" };
  if (Array.isArray(value)) return { type: "array" };
  if (!isObject(value)) return {};
  const properties = Object.entries(value).map(([name, each]) => [name, schemaLike(each)]);
  return { type: "object", properties: Object.fromEntries(properties) };
}

/** Pairs of a label and a value, if the schema allows only a few values. */
export function choicesOf(schema) {
  if (schema.enum) return schema.enum.map((value) => [String(value), value]);
  return schema.type === "boolean" ? [["Yes", true], ["No", false]] : null;
}

/** As of a `Decimal`, or of `float | str`. */
export function isNumberOrText({ anyOf = [] }) {
  const types = anyOf.map((each) => each.type).filter((type) => type !== "null");
  return types.sort().join() === "number,string";
}

function checkBounds(value, { minimum, maximum, exclusiveMinimum, exclusiveMaximum }) {
  if (value < minimum) throw new Mistake(`Enter ${minimum} or more.`);
  if (value > maximum) throw new Mistake(`Enter ${maximum} or less.`);
  if (value <= exclusiveMinimum) throw new Mistake(`Enter more than ${exclusiveMinimum}.`);
  if (value >= exclusiveMaximum) throw new Mistake(`Enter less than ${exclusiveMaximum}.`);
}

const NUMBER = /^-?\d*\.?\d+(e[-+]?\d+)?$/i;
/** A float keeps this many digits, whatever they are. */
const SAFE_DIGITS = 15;

function numberFrom(typed, schema) {
  const isWhole = schema.type === "integer";
  const form = isWhole ? /^-?\d+$/ : NUMBER;
  if (!form.test(typed) || !Number.isFinite(Number(typed))) {
    throw new Mistake(isWhole ? "Enter a whole number." : "Enter a number, such as 12.5.");
  }
  checkBounds(Number(typed), schema);
  // JSON has one digit before the point, where a person may type none, or more zeros.
  return parseJson(typed.replace(/^(-?)0*(?=\d)/, "$1").replace(/^(-?)\./, (_, sign) => `${sign}0.`));
}

/** Undefined if that is left to Python, whose patterns may mean something else outside ASCII. */
function fitsPattern(typed, pattern) {
  if (!pattern || /[^ -~]/.test(typed)) return undefined;
  try {
    return new RegExp(pattern, "u").test(typed);
  } catch {
    return undefined;
  }
}

/** Digits are a number, unless that would lose one that matters: a `Decimal` keeps the 0 of 19.90. */
function numberOrTextFrom(typed, { anyOf }) {
  const [asNumber, asText] = ["number", "string"].map((type) => anyOf.find((each) => each.type === type));
  const digits = typed.trim();
  const fits = (text) => fitsPattern(text, asText.pattern);
  if (!NUMBER.test(digits) && fits(typed) !== false) return textFrom(typed, asText);
  const number = numberFrom(digits, asNumber);
  if (JSON.stringify(number) === digits) return number;
  const isDecimal = fits(digits) && !fits("words");
  return isDecimal || significantDigits(digits).length > SAFE_DIGITS ? digits : number;
}

function isDay(typed) {
  // `Date` takes 30 February for a day in March, so the day must come back as it was typed.
  return new Date(typed).toJSON()?.slice(0, 10) === typed;
}

function textFrom(typed, { format, minLength, maxLength, pattern }) {
  if (format === "date" && !isDay(typed)) throw new Mistake("Enter a date, such as 2030-01-31.");
  if (format === "date-time" && !isDay(typed.slice(0, 10))) {
    throw new Mistake("Enter a date and time, such as 2030-01-31T09:00:00Z.");
  }
  const { length } = [...typed];
  if (length < minLength) throw new Mistake(`Enter ${minLength} or more characters.`);
  if (length > maxLength) throw new Mistake(`Enter at most ${maxLength} characters.`);
  if (fitsPattern(typed, pattern) === false) throw new Mistake(`Enter text that matches ${pattern}`);
  return typed;
}

function jsonFrom(typed, { type }) {
  let value;
  try {
    value = parseJson(typed);
  } catch {
    if (!type && !/^\s*[[{]/.test(typed)) return typed;
  }
  if (type === "array" && !Array.isArray(value)) throw new Mistake('Enter a list, such as ["a", "b"].');
  if (type === "object" && !isObject(value)) throw new Mistake('Enter an object, such as {"name": 1}.');
  if (value === undefined) throw new Mistake("Check the brackets, quotes and commas: this is not JSON.");
  return value;
}

/** The value that was typed into a field. Throws a `Mistake`. */
export function valueFrom(typed, schema) {
  if (schema.type === "string") return textFrom(typed, schema);
  if (schema.type === "integer" || schema.type === "number") return numberFrom(typed.trim(), schema);
  return isNumberOrText(schema) ? numberOrTextFrom(typed, schema) : jsonFrom(typed, schema);
}
