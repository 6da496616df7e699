// Modal dialogs: a question to confirm, a form to fill in, or something to read.
import { fill, focusOn, h } from "../lib/dom.js";
import { action, isUntold } from "./feedback.js";

/**
 * Shows `body`, and gives whether the person went ahead. Without a `verb`, it can only be closed.
 * It cannot be left while `submit` runs. If that fails, it stays open and shows why.
 */
export function dialog({ title, body, verb, submit, style = "primary" }) {
  const opener = document.activeElement;
  const problem = h("div");
  let isWorking = false;
  let isSubmitted = false;

  async function goAhead() {
    isWorking = true;
    back.ariaDisabled = "true";
    fill(problem);
    try {
      await submit?.();
      isSubmitted = true;
      node.close();
    } catch (error) {
      if (!node.open) throw error;
      if (isUntold(error)) fill(problem, h("p.notice.bad", { role: "alert" }, error.message));
      if (problem.firstChild) problem.scrollIntoView({ block: "center" });
    } finally {
      isWorking = false;
      back.ariaDisabled = null;
    }
  }

  const leave = () => isWorking || node.close();
  const back = h("button", { type: "button", onclick: leave }, verb ? "Go back" : "Close");
  const ahead = verb && Object.assign(action(verb, goAhead, style), { type: "submit" });
  const form = h("form.stack", { novalidate: true, onsubmit: (event) => event.preventDefault() },
    h("h2", null, title),
    body,
    problem,
    h("div.row.buttons", null, back, ahead));
  const oncancel = (event) => isWorking && event.preventDefault();
  const node = h("dialog", { "aria-label": title, oncancel }, form);

  document.body.append(node);
  node.showModal();
  const closed = new AbortController();
  // It is about the page beneath it, so it goes when that does.
  addEventListener("hashchange", leave, { signal: closed.signal });
  return new Promise((resolve) => {
    node.addEventListener("close", () => {
      closed.abort();
      node.remove();
      if (document.activeElement === document.body) {
        focusOn(opener.isConnected ? opener : document.querySelector("main"));
      }
      resolve(isSubmitted);
    });
  });
}
