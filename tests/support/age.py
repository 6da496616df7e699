"""Apache AGE in PGlite, installed from npm on first use. Its connections share one backend."""

import json
import shutil

from tests.support import npm
from tests.support.servers import CACHE, _Server

PACKAGES = [f"@electric-sql/{name}" for name in ("pglite@0.6.3", "pglite-socket@0.3.4", "pglite-age@0.1.3")]
FOLDER = CACHE / "pglite-0.6.3"
SCRIPT = """
const need = require("node:module").createRequire(%s);
const { PGlite } = need("@electric-sql/pglite");
const { age } = need("@electric-sql/pglite-age");
const { PGLiteSocketServer } = need("@electric-sql/pglite-socket");
PGlite.create({ extensions: { age } })
  .then((db) => new PGLiteSocketServer({ db, host: "127.0.0.1", port: %d, maxConnections: 10 }).start())
  .then(() => console.log("AGE is serving"));
"""


class AGE(_Server):
    READY = "AGE is serving"

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres?sslmode=disable"

    def _find(self):
        npm.installed(FOLDER, *PACKAGES)
        return shutil.which("node")

    def _arguments(self):
        return [self._keeper.write("serve.cjs", SCRIPT % (json.dumps(f"{FOLDER}/"), self.port))]
