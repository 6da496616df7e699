// The token, the chosen tenant and what pages remember, which last as long as the tab.

const TOKEN = `perdure.token ${location.pathname}`;
const TENANT = `perdure.tenant ${location.pathname}`;
const NOTES = `perdure.note ${location.pathname} `;

const noteKey = (key) => NOTES + JSON.stringify([session.tenant(), key]);

export const session = {
  token: () => sessionStorage.getItem(TOKEN),

  /** The tenant that the operator has chosen, or null for the token's own. */
  tenant: () => sessionStorage.getItem(TENANT),

  keep(token) {
    session.forget();
    sessionStorage.setItem(TOKEN, token);
  },

  choose(tenant) {
    if (tenant) sessionStorage.setItem(TENANT, tenant);
    else sessionStorage.removeItem(TENANT);
  },

  /** Keeps a value in the chosen tenant until the tab signs out. Null removes it. */
  remember(key, value) {
    try {
      if (value === null) sessionStorage.removeItem(noteKey(key));
      else sessionStorage.setItem(noteKey(key), JSON.stringify(value));
    } catch {
      // The storage is full. The page works without it.
    }
  },

  recall: (key) => JSON.parse(sessionStorage.getItem(noteKey(key))),

  forget() {
    for (const key of Object.keys(sessionStorage)) {
      if (key.startsWith(NOTES)) sessionStorage.removeItem(key);
    }
    sessionStorage.removeItem(TOKEN);
    sessionStorage.removeItem(TENANT);
  },

  /** Called when the gateway does not know the token. */
  onExpired() {},
};
