import { svg } from "../lib/dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  overview: "M5 20v-8M12 20V4M19 20V9",
  runs: "M4 6h9M8 12h12M6 18h9",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l2 3h4l2-3h5",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  agents: "M5 8h14v11H5zM12 8V4M9.5 13v1M14.5 13v1M2 13v2M22 13v2",
  schedules: `${RING}M12 7v5l3 2`,
  workers: "M4 4h16v6H4zM4 14h16v6H4zM8 7h.01M8 17h.01",
  model: "M12 3l2.4 6.6L21 12l-6.6 2.4L12 21l-2.4-6.6L3 12l6.6-2.4z",
  tool: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  attach: "M19 11l-7 7a5 5 0 0 1-7-7l7-7a3 3 0 0 1 5 5l-7 7a1.4 1.4 0 0 1-2-2l6-6",
  person: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8M5 20a7 5 0 0 1 14 0",
  signal: "M13 3L5 14h6l-1 7 8-11h-6z",
  event: "M12 9a3 3 0 1 0 0 6 3 3 0 0 0 0-6",
  theme: `${RING}v18M12 9h5M12 15h5`,
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
};

export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
