// Tells a click that was aimed at a button from one that the button got by sliding under the pointer.
//
// A mouse shows where it is aimed before it clicks. A finger does not, so a tap counts only if its button
// has stood still for long enough to be seen.
import { likeness } from "./dom.js";

/** A hand that rests on a mouse still moves it by a few pixels. */
const TREMOR_PX = 8;
/** How long a person needs to notice that the page has moved. */
const NOTICE_MS = 700;

// The mouse.

/** The mouse's last move: where it went, and the likeness of the button that was there at the time. */
let aim = null;
let slidAt = -Infinity;

function isInside({ x, y }, node) {
  const box = node.getBoundingClientRect();
  return x > box.left + 1 && x < box.right - 1 && y > box.top + 1 && y < box.bottom - 1;
}

addEventListener("pointermove", ({ clientX: x, clientY: y, target, timeStamp }) => {
  const button = target.closest?.("button");
  const at = button && likeness(button);
  const distance = aim ? Math.hypot(x - aim.x, y - aim.y) : Infinity;
  const isTremor = distance >= 1 && distance <= TREMOR_PX;
  if (isTremor && button && at !== aim.at && isInside(aim, button)) slidAt = timeStamp;
  aim = { x, y, at };
});

// Whoever scrolls means the page to move.
addEventListener("wheel", () => (aim = null), { passive: true });

/** If so, the next click counts. */
function slidUnderMouse(button, click) {
  if (!aim) return false;
  const slid = aim.at !== likeness(button) || click.timeStamp - slidAt < NOTICE_MS;
  aim.at = likeness(button);
  slidAt = -Infinity;
  return slid;
}

// A finger or a pen.

const touchScreen = matchMedia("(any-pointer: coarse)");
/** Each button's `place`, and `since` when it has been there. */
let standing = new Map();
let press = null;

function placeOf(button) {
  const { left, top } = button.getBoundingClientRect();
  return `${Math.round(left)} ${Math.round(top)} ${likeness(button)}`;
}

/** After the page has changed. A button that is drawn anew where it was has not moved. */
function noteMoves() {
  if (!touchScreen.matches) return;
  const before = new Map([...standing.values()].map(({ place, since }) => [place, since]));
  standing = new Map([...document.querySelectorAll("button")].map((button) => {
    const place = placeOf(button);
    return [button, { place, since: before.get(place) ?? performance.now() }];
  }));
}

/** After the person has moved the page themselves, which surprises nobody. */
function followMoves() {
  for (const [button, stand] of standing) stand.place = placeOf(button);
}

const EVERY_CHANGE = { subtree: true, childList: true, attributes: true, characterData: true };
new MutationObserver(noteMoves).observe(document.body, EVERY_CHANGE);
for (const name of ["scroll", "resize", "input"]) addEventListener(name, followMoves, { capture: true });

// Safari calls every click a mouse's, so the kind of pointer is taken from the press.
addEventListener("pointerdown", ({ pointerType }) => (press = { pointerType, at: performance.now() }));

const slidUnderFinger = (button) => standing.has(button) && press.at - standing.get(button).since < NOTICE_MS;

/** Whether the button came to the pointer, and not the pointer to it. */
export function slidUnderPointer(button, click) {
  const isByKeyboard = !click.detail || !press;
  if (isByKeyboard) return false;
  return press.pointerType === "mouse" ? slidUnderMouse(button, click) : slidUnderFinger(button);
}
