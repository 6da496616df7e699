// Compares a call's arguments with a person's edits, field by field.
import { isObject, isSame } from "./schema.js";

/** An object that is deeper or has more fields counts as one value. */
const MAX_DEPTH = 3;
const MAX_FIELDS = 50;

const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);

function hasFields(value) {
  const count = isObject(value) ? Object.keys(value).length : 0;
  return count > 0 && count <= MAX_FIELDS;
}

function compared(before, after, path) {
  return Object.keys({ ...before, ...after }).flatMap((name) => {
    const was = own(before, name);
    const value = own(after, name);
    const here = [...path, name];
    if (hasFields(was) && hasFields(value) && here.length < MAX_DEPTH) return compared(was, value, here);
    return [{ name: here.join(" › "), value, was, isEdited: !isSame(was, value) }];
  });
}

/**
 * A `{name, value, was, isEdited}` for each argument, or for each field of one that is an object.
 * `was` is undefined for a field that the edits add, and `value` for one that they remove.
 */
export const fieldsOf = (given, edits) => compared(given, { ...given, ...edits }, []);
