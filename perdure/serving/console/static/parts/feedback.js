// Buttons that act, and the toasts that say how it went.
import { slidUnderPointer } from "../lib/aim.js";
import { h } from "../lib/dom.js";

const MAX_TOASTS = 3;

export function toast(message, tone = "good") {
  const toasts = document.getElementById("toasts");
  const node = h(`div.${tone}`, { role: tone === "bad" && "alert" }, message);
  toasts.append(node);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild.remove();
  setTimeout(() => node.remove(), tone === "bad" ? 10000 : 3000);
}

/** Whether an error still has to be told. A form shows its own, and an abort means that the page was left. */
export const isUntold = (error) => !error.shown && error.name !== "AbortError";

/** A button that takes one deliberate click, is busy while `work` runs, and reports its failure. */
export function action(label, work, style) {
  const button = h(style ? `button.${style}` : "button", { type: "button" }, label);
  // A key that is held down would otherwise go on to press whatever gets the focus next.
  button.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  });
  button.addEventListener("click", async (event) => {
    event.preventDefault();
    const isDoubleClick = event.detail > 1;
    if (button.ariaDisabled || isDoubleClick) return;
    if (slidUnderPointer(button, event)) {
      return toast("The page moved, so nothing was done. Look, and press again.", "warn");
    }
    // Not `disabled`, which would drop the focus.
    button.ariaDisabled = "true";
    try {
      await work();
    } catch (error) {
      if (isUntold(error)) toast(error.message, "bad");
    } finally {
      button.ariaDisabled = null;
    }
  });
  return button;
}
