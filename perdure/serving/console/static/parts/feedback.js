import { h } from "../lib/dom.js";

export function toast(message, tone = "good") {
  const node = h(`div.${tone}`, null, message);
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), tone === "bad" ? 10000 : 3000);
}

/** A button that is disabled while `work` runs, and reports its failure. */
export function action(label, work, style) {
  const button = h(style ? `button.${style}` : "button", { type: "button" }, label);
  button.addEventListener("click", async () => {
    button.disabled = true;
    try {
      await work();
    } catch (error) {
      if (error.name !== "AbortError") toast(error.message, "bad");
    } finally {
      button.disabled = false;
    }
  });
  return button;
}

export function confirmed(question, consequence, verb) {
  const buttons = [h("button.push", null, "Go back"), h("button.primary", { value: "yes" }, verb)];
  const form = h("form.stack", { method: "dialog" },
    h("h2", null, question), h("p.muted", null, consequence), h("div.row", null, buttons));
  const dialog = document.body.appendChild(h("dialog", { "aria-label": question }, form));
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    dialog.remove();
    resolve(dialog.returnValue === "yes");
  }));
}
