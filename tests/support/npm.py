"""Programs from npm, installed into the cache folder on first use."""

import shutil

from tests.support.conda import CACHE
from tests.support.installing import install_once
from tests.support.missing import missing


def installed(prefix, *specs):
    """The `node_modules` of a prefix that holds these packages."""
    if not (shutil.which("npm") and shutil.which("node")):
        missing(f"{specs[0]} needs node and npm on the PATH.")
    options = "--ignore-scripts", "--no-audit", "--no-fund"
    if error := install_once(prefix, "npm", "install", "--prefix", prefix, *options, *specs):
        missing(f"Could not install {', '.join(specs)} with npm: {error}")
    return prefix / "node_modules"


def package(name, version):
    """The folder of that package."""
    return installed(CACHE / "npm" / f"{name.replace('/', '-')}-{version}", f"{name}@{version}") / name
