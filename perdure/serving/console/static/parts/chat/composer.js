// The box to type in, with the files that go with the message.
import { call } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { newId } from "../../lib/ids.js";
import { action, toast } from "../feedback.js";
import { icon } from "../icons.js";
import { blockOf, MAX_BYTES, MAX_FILES, sizeOf } from "./attachments.js";
import { draftOf, markUsed } from "./drafts.js";

/** Sends the draft, and takes out of it what was sent. What was typed meanwhile stays. */
async function sendDraft({ agent, thread }, draft) {
  const { text, files } = draft;
  if (!text.trim() && !files.length) return;
  // The same message keeps its id after a failure, so that a lost reply cannot start two runs.
  if (draft.attempt?.text !== text || draft.attempt.files !== files) {
    draft.attempt = { text, files, id: `run_${newId()}` };
  }
  const { id } = draft.attempt;
  const blocks = await Promise.all(files.map(blockOf));
  const input = blocks.length ? [...(text.trim() ? [text] : []), ...blocks] : text;
  await call("runs.start", { agent, thread, id, input });
  markUsed(agent, thread);
  draft.attempt = null;
  draft.files = draft.files.filter((file) => !files.includes(file));
  if (draft.text.startsWith(text)) draft.write(draft.text.slice(text.length));
}

function tellUnsent({ message, passing }) {
  // After an outage nobody knows whether it arrived.
  toast(passing ? `${message} Send it again: it will not be doubled.` : `Not sent. ${message}`, "bad");
}

/** `stop` is the button that stops the thread's run, and `sent` is called after each message. */
export function composer(place, stop, sent) {
  const draft = draftOf(place.agent, place.thread);
  const box = h("textarea", {
    rows: 1,
    dir: "auto",
    placeholder: `Message ${place.agent}`,
    "aria-label": "Message",
    "aria-description": "Enter sends, and Shift+Enter starts a new line.",
    "data-autofocus": true,
  });
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const chosen = h("div.to-attach.row");
  let sending = Promise.resolve();

  function setFiles(files) {
    draft.files = files;
    show();
    box.focus();
  }

  function chip(file) {
    const remove = () => setFiles(draft.files.filter((other) => other !== file));
    return h("button", { type: "button", "aria-label": `Remove ${file.name}`, onclick: remove },
      h("span.clip", null, file.name), h("small.muted", null, sizeOf(file.size)), "×");
  }

  function show() {
    if (box.value !== draft.text) box.value = draft.text;
    fill(chosen, draft.files.map(chip));
  }

  function attach(added) {
    const files = [...draft.files, ...added];
    const bytes = files.reduce((sum, file) => sum + file.size, 0);
    if (bytes <= MAX_BYTES && files.length <= MAX_FILES) return setFiles(files);
    toast(`A message takes up to ${MAX_FILES} files, of ${sizeOf(MAX_BYTES)} together.`, "bad");
  }

  /** One at a time, so that messages arrive in the order in which they were written. */
  function send() {
    sending = sending.then(async () => {
      await sendDraft(place, draft);
      show();
      sent();
    }).catch(tellUnsent);
    box.focus();
    return sending;
  }

  function attachFrom(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach(files);
  }

  box.addEventListener("input", () => draft.write(box.value));
  box.addEventListener("paste", (event) => attachFrom(event, event.clipboardData));
  box.addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  picker.addEventListener("change", () => {
    attach(picker.files);
    picker.value = "";
  });
  const pick = h("button.quiet", { type: "button", "aria-label": "Attach files", title: "Attach files" },
    icon("attach"));
  pick.addEventListener("click", () => picker.click());
  show();
  return h("div.composer", null, chosen, picker, pick, box, stop, action("Send", send, "primary"));
}
