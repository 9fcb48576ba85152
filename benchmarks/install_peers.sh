#!/usr/bin/env bash
# Install the peers under DIR (10 GB). Their pins conflict, so each has its own environment with a shared PyTorch.
# They need Python 3.14, and a PyTorch that still has torch.jit.load.
set -euo pipefail
dir=$(realpath -m "${1:?usage: install_peers.sh DIR}")
get_site_packages() { "$dir/$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
python3.14 -m venv "$dir/torch"
"$dir/torch/bin/pip" install -q torch==2.14.1 torchvision==0.29.1
for peer in wsinfer lazyslide tiatoolbox; do
  python3.14 -m venv "$dir/$peer"
  get_site_packages torch >"$(get_site_packages $peer)/torch.pth"
done
"$dir/wsinfer/bin/pip" install -q wsinfer==0.6.1 'zarr<3' 'tiffslide<3' 'tifffile<2025.5.21' openslide-python openslide-bin
"$dir/lazyslide/bin/pip" install -q lazyslide==0.13.0 openslide-python openslide-bin
# TIAToolbox pins an older torch, but works with this version.
"$dir/tiatoolbox/bin/pip" install -q --no-deps tiatoolbox==2.1.3
"$dir/tiatoolbox/bin/python" -c 'from importlib.metadata import requires
print("\n".join(r for r in requires("tiatoolbox") if not r.startswith("torch")))' >"$dir/tiatoolbox/requirements.txt"
"$dir/tiatoolbox/bin/pip" install -q -r "$dir/tiatoolbox/requirements.txt"
