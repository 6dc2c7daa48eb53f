#!/usr/bin/env bash
# The jets that the shipped weights learn from, are chosen on, and are tested on.
# usage: weights/simulate.sh DIRECTORY [SAMPLE ...]    It needs Delphes, and resumes if it is stopped.
set -euo pipefail
directory=$1
shift

ten="--classes jetclass --energy 13000"
confused="--classes QCD,Wqq,Zqq,Hcc,Hgg,H4q --energy 13000"  # the classes with the most errors
benchmark="--classes qcd,top --detector top-tagging --no-underlying-event"
wide="--pt 300 2000 --spectrum flat"

while read -r name seed jets options; do
  if [[ $# == 0 || " $* " == *" $name "* ]]; then
    jettag simulate --out "$directory/$name/" --seed "$seed" --jets "$jets" $options
  fi
done <<SAMPLES
fast/val         40  10000 $ten --detector cms --pt 500 1000 --fast --background z-jets
fast/core        41 750000 $ten --detector cms --pt 500 1000 --fast --background z-jets
fast/confused    42 300000 $confused --detector cms --pt 500 1000 --fast
fast/wide        43  30000 $ten --detector cms $wide --fast
general/val       2  10000 $ten --detector cms --pt 500 1000
general/atlas    11  20000 $ten --detector atlas $wide
general/coarse   12  15000 $ten --detector top-tagging --no-underlying-event --pt 450 1000
general/pileup   13   4000 $ten --detector cms --pileup 40 --pt 500 1000 --spectrum flat
top/val          23   8000 $benchmark --pt 550 650 --leading-only
top/core         51  80000 $benchmark --pt 530 680 --fast
top/wide         52  24000 $benchmark $wide --fast
top/cms          53  50000 --classes qcd,top --detector cms $wide --fast
top/atlas        54  12000 --classes qcd,top --detector atlas $wide --fast
flavour/core      0  40000 --classes flavour --pt 20 150 --fast
test/jetclass   101  10000 $ten --detector cms --pt 500 1000
test/wide       102  20000 --classes qcd,top --detector cms $wide
test/atlas      103   4000 --classes qcd,top --detector atlas $wide
test/pileup     104   2000 --classes qcd,top --detector cms --pileup 40 --pt 500 1000
test/hard       105   4000 $benchmark --pt 1200 2000 --spectrum flat
test/gluons     106  28000 --classes quark,gluon --detector cms --pt 500 1000
test/resonances 107  28000 --classes qcd,resonance --detector cms --pt 500 1000
SAMPLES
