const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

export const number = (value) => compact.format(value);
export const percent = (value) => `${number(value * 100)}%`;
export const tokens = (usage) => number((usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0));
export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2) ?? "");
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const textOf = (blocks) => blocks.filter((b) => b.type === "text").map((b) => b.text).join("");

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
