// Tells a click that was aimed at a button from one that the button got by sliding under the pointer.
import { likeness } from "./dom.js";

/** A hand that rests on a mouse still moves it by a few pixels. */
const TREMOR_PX = 8;
/** How long a person needs to notice that the page has moved. */
const NOTICE_MS = 700;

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

/** Whether the button came to the pointer, and not the pointer to it. If so, the next click counts. */
export function slidUnderPointer(button, click) {
  if (click.pointerType !== "mouse" || !click.detail || !aim) return false;
  const slid = aim.at !== likeness(button) || click.timeStamp - slidAt < NOTICE_MS;
  aim.at = likeness(button);
  slidAt = -Infinity;
  return slid;
}
