#!/usr/bin/env bash
# Simulate, distil and write the newest shipped weights into DIRECTORY. It resumes if it is stopped.
# usage: weights/remake.sh DIRECTORY TOP.npz    TOP.npz is the input of convert_top.py.
set -euo pipefail
script_directory=$(realpath "$(dirname "$0")")
top_path=$(realpath "$2")
mkdir -p "$1"
cd "$1"

if [[ ! -e ParT_full.safetensors ]]; then
  jettag fetch part --out weaver
  jettag import-weaver weaver/ParT_full.pt --data-config weaver/JetClass_full.yaml --out ParT_full.safetensors
fi
python "$script_directory/convert_top.py" "$top_path" official
"$script_directory/simulate.sh" . fast/{val,core,confused,wide} general/{val,atlas,coarse,pileup} \
  top/{val,core,wide,cms,atlas} flavour/core

# Particle Transformer teaches only on jets like those that it was trained on.
for sample in fast/{core,confused}; do
  python "$script_directory/teach.py" $sample "taught/${sample#*/}" --student general-tracks-v1 --teacher ParT_full.safetensors
done
for sample in fast/wide general/{atlas,pileup}; do
  python "$script_directory/teach.py" $sample "taught/${sample#*/}" --student general-tracks-v1
done

# `general` is less sensitive to soft particles, but less accurate on jets like the benchmark's.
for path in official/top-train.parquet top/{core,wide,cms,atlas}/*.parquet; do
  second_teacher=top-reln-plus-tiny-v1
  [[ $path != top/cms/* && $path != top/atlas/* ]] || second_teacher=general
  [[ -e top-taught/$path ]] || python "$script_directory/teach_top.py" "$path" "top-taught/$path" top-reln-plus-v2 $second_teacher
done

for name in general-tracks top-reln-plus top-reln-plus-tiny flavour-simulated; do
  jettag train "$script_directory/$name.yaml" --out "runs/$name"
  cp "runs/$name/model.safetensors" "$name.safetensors"
done
python "$script_directory/record_domains.py" . .
