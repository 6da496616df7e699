// Images and files: turning chosen ones into a run's input, and showing those of a message.
import { call } from "../../lib/api.js";
import { download, h } from "../../lib/dom.js";
import { action } from "../feedback.js";
import { icon } from "../icons.js";

/** Base64 adds a third, and the gateway takes bodies of 16 MiB. */
export const MAX_BYTES = 10_000_000;
export const MAX_FILES = 20;

/** Those that models take as images. Any other, such as SVG, goes as a file. */
const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const PREVIEW_WIDTH = 480;

export function sizeOf(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 1e6 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Remove it, and attach it again.`));
    reader.readAsDataURL(file);
  });
}

export async function blockOf(file) {
  return {
    type: IMAGES.includes(file.type) ? "image" : "file",
    media_type: file.type || "application/octet-stream",
    name: file.name,
    data: await base64Of(file),
  };
}

/** The blob is not given the file's own type, so that no browser ever opens it as a page of the console. */
async function fetchBlob(where) {
  const { data } = await call("threads.attachment", where);
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  return new Blob([bytes], { type: "application/octet-stream" });
}

/** A canvas needs no address, so the Content-Security-Policy can go on forbidding images from elsewhere. */
function preview(where) {
  const canvas = h("canvas", { role: "img", "aria-label": "An attached image" });
  async function draw() {
    const image = await createImageBitmap(await fetchBlob(where), { resizeWidth: PREVIEW_WIDTH });
    canvas.width = image.width;
    canvas.height = image.height;
    canvas.getContext("2d").drawImage(image, 0, 0);
  }
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some(({ isIntersecting }) => isIntersecting)) return;
    observer.disconnect();
    // If it cannot be drawn, the button below it still downloads it.
    draw().catch(() => canvas.remove());
  });
  observer.observe(canvas);
  return canvas;
}

export function attachments(place, message) {
  return message.attachments.map(({ name, media_type: type, size }, index) => {
    const where = { ...place, message: message.id, index };
    const isImage = IMAGES.includes(type);
    const shownName = name || (isImage ? `image.${type.split("/")[1]}` : "file");
    const label = [icon("attach"), h("span.clip", null, shownName), h("small.muted", null, sizeOf(size))];
    const save = action(label, async () => download(await fetchBlob(where), shownName));
    return h("div.attachment", null, isImage && preview(where), save);
  });
}
