// What a chat keeps when its page is left: the open thread, and what has been typed but not sent.
import { newId } from "../../lib/ids.js";
import { session } from "../../lib/session.js";

export const lastPlace = () => session.recall(["chat"]);
export const rememberPlace = (place) => session.remember(["chat"], place);

/** "New thread" leads to the same one until something is sent there, so that its draft is found again. */
export function unusedThread(agent) {
  const thread = session.recall(["unused", agent]) ?? `chat-${newId()}`;
  session.remember(["unused", agent], thread);
  return thread;
}

export function markUsed(agent, thread) {
  if (session.recall(["unused", agent]) === thread) session.remember(["unused", agent], null);
}

const drafts = new Map();

/** A thread's draft. Its text also survives a reload. Files are too large for that. */
export function draftOf(agent, thread) {
  const key = ["draft", agent, thread];
  const name = JSON.stringify([session.tenant(), key]);
  if (!drafts.has(name)) {
    drafts.set(name, {
      text: session.recall(key) ?? "",
      files: [],
      /** The last attempt to send, if it failed. */
      attempt: null,
      write(text) {
        this.text = text;
        session.remember(key, text || null);
      },
    });
  }
  return drafts.get(name);
}
