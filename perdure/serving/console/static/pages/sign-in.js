import { session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { brand } from "../parts/shell.js";
import { notice } from "../parts/widgets.js";

export function signIn(error, retry) {
  const token = h("input", { type: "password", required: true, placeholder: "Token", "aria-label": "Token" });
  const refused = error.status === 401;
  const problem = refused ? session.token() && "That token is wrong, or was revoked." : error.message;
  if (refused) session.forget();
  function onsubmit(event) {
    event.preventDefault();
    session.keep(token.value.trim());
    retry();
  }
  return h("form.card.padded.stack.sign-in", { onsubmit },
    brand(), h("h1", null, "Sign in"),
    h("p.muted", null, "Open the link that ", h("code", null, "perdure serve"), " printed, or paste a token from ",
      h("code", null, "perdure token"), "."),
    problem && notice(problem), token, h("button.primary", null, "Sign in"));
}
