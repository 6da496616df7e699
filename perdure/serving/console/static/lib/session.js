// The token and the chosen tenant, which last as long as the tab.

const TOKEN = `perdure.token ${location.pathname}`;
const TENANT = `perdure.tenant ${location.pathname}`;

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

  forget() {
    sessionStorage.removeItem(TOKEN);
    sessionStorage.removeItem(TENANT);
  },

  /** Called when the gateway does not know the token. */
  onExpired() {},
};
