// Numbers, times and values as words.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

export const number = (value) => compact.format(value);
export const percent = (value) => `${number(value * 100)}%`;
export const tokens = (usage) => number((usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0));
export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2) ?? "");

/** Spells out the invisible marks that reorder text, with which 1000 can be made to look like 0001. */
export const unmasked = (words) =>
  words.replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const textOf = (blocks) => blocks.filter((b) => b.type === "text").map((b) => b.text).join("");

/** A date and time in the reader's zone. A sleep for ever ends later than a `Date` can say. */
export const moment = (time) => (Number.isNaN(+new Date(time)) ? "never" : calendar.format(new Date(time)));

/** What a run waits for, such as "for a timer, until…", with its times in the reader's zone. */
export const waitInWords = (reason) =>
  `for ${reason.replace(/(?<=until )\d{4}-\d\d-\d\dT[\d:.]+\+00:00/g, moment)}`;

export function cost(dollars) {
  if (dollars == null) return "unpriced";
  return `$${dollars.toFixed(dollars > 0 && dollars < 1 ? 4 : 2)}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${number(seconds / 60)} min`;
  return seconds < 86400 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} d`;
}

export function ago(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const unit = UNITS.find(([, size]) => Math.abs(seconds) >= size);
  if (!unit) return seconds > 5 ? "within a minute" : "just now";
  return relative.format(Math.round(seconds / unit[1]), unit[0]);
}

/** A value that has no parts, or a block of a message, as words. Gives null for any other value. */
export function wordsFor(value) {
  if (value == null) return "";
  if (typeof value !== "object" || JSON.isRawJSON?.(value)) return text(value);
  if (value.type === "text" && typeof value.text === "string") return value.text;
  const isAttachment = ["image", "file"].includes(value.type) && "media_type" in value;
  return isAttachment ? `(${value.name || value.media_type})` : null;
}

/** Any value as one line, such as "order: 42, cents: 1999". */
export function inline(value) {
  const words = wordsFor(value);
  if (words !== null) return words;
  if (Array.isArray(value)) return value.map(inner).join(", ");
  return Object.entries(value).map(([name, each]) => `${name}: ${inner(each)}`).join(", ");
}

/** Brackets show where a list or an object within another ends. */
const inner = (value) =>
  wordsFor(value) ?? (Array.isArray(value) ? `[${inline(value)}]` : `(${inline(value)})`);

const DAYS = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/** The common kinds of cron line as words, and any other as it is. */
export function cronInWords(line) {
  const [minute, hour, day, month, weekday, ...more] = line.trim().split(/\s+/);
  const isNumber = (field) => /^\d+$/.test(field);
  if (month !== "*" || more.length) return line;
  if (hour === "*" && day === "*" && weekday === "*") {
    if (minute === "*") return "Every minute";
    if (/^\*\/(2|3|4|5|6|10|12|15|20|30)$/.test(minute)) return `Every ${minute.slice(2)} minutes`;
    if (isNumber(minute)) return `Every hour at :${minute.padStart(2, "0")}`;
  }
  if (!isNumber(minute) || !isNumber(hour)) return line;
  const time = `${hour.padStart(2, "0")}:${minute.padStart(2, "0")}`;
  if (day !== "*") return isNumber(day) && weekday === "*" ? `Day ${day} of each month at ${time}` : line;
  if (weekday === "*") return `Every day at ${time}`;
  if (weekday === "1-5") return `Monday to Friday at ${time}`;
  return /^[0-7]$/.test(weekday) ? `Every ${DAYS[weekday]} at ${time}` : line;
}
