// The card on which a person settles an approval, a question or a doubt.
// It holds their edits and their note, so that a decision sends what the card shows, whoever asks for it.
import { call } from "../../lib/api.js";
import { fill, focusOn, h } from "../../lib/dom.js";
import { unmasked } from "../../lib/format.js";
import { capitalized, labelOf, toneOf } from "../../lib/words.js";
import { diff, isDiff } from "../diff.js";
import { action, isUntold, toast } from "../feedback.js";
import { badge, runLink, when } from "../widgets.js";
import { answerControls } from "./answer.js";
import { argumentList, edited } from "./arguments.js";
import { briefing } from "./briefing.js";
import { decisionsFor, send } from "./decisions.js";

const NOTES = { approval: "Reason, if any", doubt: "Its result, or else your reason" };
/** The end of a doubt's prompt, which is for the tool's author. */
const FOR_THE_AUTHOR = /To avoid the next doubt.*$/s;
const CHECK_FIRST = "Check the other system first, and be sure that this attempt can no longer take effect.";

/** A change plan's diff says all that its arguments do. Any other call's arguments are always shown. */
const isPlan = ({ tool, prompt }) => tool === "propose_changes" && isDiff(prompt);

/** A question of one short line is its card's title. */
const isTitle = ({ kind, prompt }) => kind === "question" && /^.{1,120}$/.test(prompt);

function promptOf({ kind, prompt }) {
  if (isTitle({ kind, prompt })) return null;
  if (isDiff(prompt)) return diff(prompt);
  const words = kind === "doubt" ? prompt.replace(FOR_THE_AUTHOR, CHECK_FIRST) : prompt;
  return words && h("p.text.prompt", { dir: "auto" }, unmasked(words));
}

const origin = ({ agent, caller, opened_at: opened, to, expires_at: expires }) =>
  h("p.muted.origin", null,
    "Asked by ", h("b", null, agent), " for ", h("b", null, caller), ", ", when(opened),
    to && [" · to ", h("b", null, to)],
    expires && [" · expires ", when(expires)]);

export class Card {
  /** "open", or the outcome of this tab's decision, or "closed" if it has ended in any other way. */
  state = "open";
  edits = {};
  #isSending = false;
  #changed;
  #arguments = h("div");
  #buttons = h("div.row");
  #problem = h("div");
  #stamp = h("p.stamp");
  #note;

  /** `changed` is called after a decision. With `ticked`, the card has a checkbox, which calls that. */
  constructor(request, { changed, ticked, viewed }) {
    const { kind, tool, run_id: runId } = request;
    const title = isTitle(request) ? request.prompt : (tool ?? "A question");
    this.request = request;
    this.#changed = changed;
    this.#note = h("input", { placeholder: NOTES[kind], "aria-label": NOTES[kind], maxlength: 8000 });
    if (ticked && request.can_settle && kind !== "question") {
      this.checkbox = h("input", { type: "checkbox", "aria-label": `Select ${tool}`, onchange: ticked });
    }
    this.node = h(`article.card.padded.stack.request.${toneOf(kind)}`, { "aria-label": `${title}: ${kind}` },
      h("header", null,
        h("div.row", null,
          this.checkbox,
          h("h2", { dir: "auto" }, title),
          badge(kind),
          request.can_view_run && runId !== viewed && h("span.push", null, runLink(runId, "View run"))),
        origin(request)),
      promptOf(request),
      this.#arguments,
      request.can_settle && briefing(request),
      h("div.decision", null, h("div.stack.controls", null, this.#controls(), this.#problem), this.#stamp));
    this.node.key = request.id;
    this.#drawArguments();
    this.#drawButtons();
  }

  get isOpen() {
    return this.state === "open";
  }

  get note() {
    return this.#note.value.trim();
  }

  /** Sends a decision about the call as the card shows it. `reason` stands in for an empty note. */
  decide(outcome, reason = "") {
    const { id, arguments: seen } = this.request;
    const draft = { id, seen, edits: this.edits, note: this.note || reason };
    return this.#settle(outcome, () => send(outcome, draft));
  }

  /** Takes the request as it is listed now, or nothing if it no longer is. */
  update(request) {
    if (!request) {
      if (this.isOpen) this.#become("closed");
      return;
    }
    if (this.state === "closed") this.#become("open");
    if (request.run_ended !== this.request.run_ended) {
      this.request = { ...this.request, run_ended: request.run_ended };
      this.#drawButtons();
    }
  }

  #controls() {
    const { kind, id, to, schema, can_settle: canSettle } = this.request;
    if (!canSettle) return h("p.muted", null, `This waits for ${to ?? "an owner"}.`);
    if (kind !== "question") return h("div.row", null, this.#buttons, this.#note);
    const answer = (value) => this.#settle("answered", () => call("requests.answer", { id, value }));
    return answerControls(schema, (value) => this.#pressed(() => answer(value)));
  }

  #drawArguments() {
    fill(this.#arguments, !isPlan(this.request) && argumentList(this.request.arguments ?? {}, this.edits));
  }

  #drawButtons() {
    const { kind, prompt, arguments: given } = this.request;
    // A diff would not follow an edit, and so would no longer show what will happen.
    const canEdit = kind === "approval" && !isDiff(prompt) && Object.keys(given ?? {}).length > 0;
    fill(this.#buttons,
      decisionsFor(this.request).map(({ outcome, label, style }) =>
        action(label, () => this.#pressed(() => this.decide(outcome)), style)),
      canEdit && action("Edit", () => this.#edit()));
  }

  async #edit() {
    const edits = await edited(this.request, this.edits);
    // A card that has been decided meanwhile must go on showing what was decided.
    if (this.#isSending || !this.isOpen) throw new Error("It is decided already, so the edit was not kept.");
    this.edits = edits;
    // A refusal was about the arguments as they were.
    fill(this.#problem);
    this.#drawArguments();
  }

  async #pressed(decide) {
    await decide();
    toast([capitalized(this.#outcome()), this.request.tool].filter(Boolean).join(": "));
    await this.#changed();
  }

  async #settle(outcome, sending) {
    if (this.#isSending) throw new Error("Your last decision about this is still on its way.");
    this.#isSending = true;
    try {
      await sending();
      this.#become(outcome);
    } catch (error) {
      // Somebody else's decision is told in a toast, because this card is about to go.
      if (error.code === "already_settled" || !this.isOpen || !isUntold(error)) throw error;
      const doubt = error.passing ? " Your decision may not have arrived. It is safe to send it again." : "";
      fill(this.#problem, h("p.notice.bad", { role: "alert" }, error.message + doubt));
      throw Object.assign(error, { shown: true });
    } finally {
      this.#isSending = false;
    }
  }

  #outcome() {
    const { expires_at: expires, run_ended: hasEnded } = this.request;
    if (this.state === "retry" && hasEnded) return "did not happen";
    if (this.state !== "closed") return labelOf(this.state);
    // A colleague may have approved it just in time, while this tab was not looking.
    const mayHaveExpired = expires && Date.parse(expires) <= Date.now();
    return mayHaveExpired ? "expired or settled elsewhere" : "settled elsewhere";
  }

  /** The stamp lies over the controls, so the card keeps its size and the cards below it their places. */
  #become(state) {
    const hadFocus = this.node.contains(document.activeElement);
    this.state = state;
    this.node.classList.toggle("settled", !this.isOpen);
    this.#stamp.className = `stamp ${toneOf(state)}`;
    fill(this.#stamp, !this.isOpen && capitalized(this.#outcome()));
    if (this.checkbox) this.checkbox.checked = false;
    if (hadFocus && !this.isOpen) focusOn(this.#stamp);
  }
}
