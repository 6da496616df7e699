// The form that asks for a token.
import { fill, h } from "../lib/dom.js";
import { session } from "../lib/session.js";
import { brand } from "../parts/shell.js";

/** Draws it into `app`. `error` is why the gateway did not let the tab in, and `retry` asks it again. */
export function signIn(app, error, retry) {
  const token = h("input", { type: "password", required: true, placeholder: "Token", "aria-label": "Token" });
  const isRefused = error.status === 401;
  const problem = isRefused ? session.token() && "That token is wrong, or was revoked." : error.message;
  if (isRefused) session.forget();

  function onsubmit(event) {
    event.preventDefault();
    session.keep(token.value.trim());
    retry();
  }

  const form = h("form.card.padded.stack.sign-in", { onsubmit },
    brand(),
    h("h1", null, "Sign in"),
    h("p.muted", null,
      "Open the link that ", h("code", null, "perdure serve"), " printed, ",
      "or paste a token from ", h("code", null, "perdure token"), "."),
    problem && h("p.notice.bad", { role: "alert" }, problem),
    token,
    h("button.primary", null, "Sign in"));
  document.title = "Sign in · Perdure";
  fill(app, h("main", null, form));
  token.focus();
}
