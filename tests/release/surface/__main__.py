import argparse
import asyncio
import sys

from tests.release.surface import product, snapshot

parser = argparse.ArgumentParser(description="Compare the public surface with its snapshot.")
parser.add_argument("--write", action="store_true", help="Pin changes. A break must be in CHANGELOG.md.")
act = snapshot.write if parser.parse_args().write else snapshot.check
sys.exit(act(asyncio.run(product.surface())))
