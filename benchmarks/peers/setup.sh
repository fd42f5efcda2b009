#!/bin/sh
# Make .venv-peers: the peers, on top of .venv, whose packages it shares and leaves as they are.
# FFCV is built from source: on Debian it needs libopencv-dev, libturbojpeg0-dev and pkg-config.
set -eu
cd "$(dirname "$0")/../.."
peers=.venv-peers
requirements=benchmarks/peers/requirements.txt
if cmp -s $requirements $peers/requirements.txt; then exit 0; fi

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
.venv/bin/python -m venv $peers
echo "import site; site.addsitedir(r'''$(packages .venv)''')" > "$(packages $peers)/project.pth"
.venv/bin/python -m pip freeze | grep -iE '^(torch|torchvision|numpy|numba|pillow)==' > $peers/pins.txt
$peers/bin/python -m pip install --requirement $requirements --constraint $peers/pins.txt
cp $requirements $peers/requirements.txt
