// The banner that says why what is on the screen may be out of date.
import { fill, h } from "../lib/dom.js";

const banner = document.getElementById("problem");
/** Each lasting error by its source, so that one view's success does not hide another's failure. */
const errors = new Map();

function draw() {
  const [error] = errors.values();
  const message = error ? `${error.message}${error.passing ? " Trying again…" : ""}` : "";
  // A screen reader would announce the same alert at every retry.
  if (message !== banner.textContent) fill(banner, message && h("p", { role: "alert" }, message));
}

/** Gives `report(error, source)`. An error is shown until its source reports null, or `signal` aborts. */
export function reporter(signal) {
  const sources = new Set();
  signal.addEventListener("abort", () => {
    for (const source of sources) errors.delete(source);
    draw();
  });
  return function report(error, source = signal) {
    if (signal.aborted || error?.name === "AbortError") return;
    if (error) {
      sources.add(source);
      errors.set(source, error);
    } else {
      sources.delete(source);
      errors.delete(source);
    }
    draw();
  };
}
