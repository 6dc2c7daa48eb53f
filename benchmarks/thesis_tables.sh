#!/bin/bash
# Submits the thesis's tables at full size, as Slurm jobs under runs/thesis/.
#
#   bash benchmarks/thesis_tables.sh digits|photos|heads [OPTION of jettag submit]...
#
# It requires the directories mnist, svhn, cifar10 and stl10 here. Run `heads` when `photos` has finished.
set -euf
options=("${@:2}") configs=$(dirname "${BASH_SOURCE[0]}")/../configs

submit_run() { # NAME CONFIG [KEY=VALUE]...
    local data=data.photos=${2%%-*}
    [[ $2 != *mnist* ]] || data=data.digits=mnist
    jettag submit "${@:2}" "$data" --seeds 3 --out "runs/thesis/$1" "${options[@]}"
}

submit_digits() {
    local sfcnn=rotated-mnist-full mean=model.integration=mean augment method size layer
    local plain="model.symmetry=none $mean" hcnn="rotated-mnist-harmonic data.train_size=12000 train.epochs=100"
    for augment in data.augment={true,false}; do
        submit_run 3.1/cnn-${augment#*=} $sfcnn $plain $augment
        for layer in mean monomials; do
            submit_run 3.1/hcnn-$layer-${augment#*=} $hcnn model.integration=$layer $augment
            submit_run 3.1/sfcnn-$layer-${augment#*=} $sfcnn model.integration=$layer $augment
        done
    done
    for method in random least_squares connectivity magnitude; do
        submit_run 4.1/$method $sfcnn model.selection.method=$method
        submit_run 4.1/$method-catalogue $sfcnn model.selection.method=$method model.selection.catalogue=true
    done
    for size in 500 1000 2000 4000 6000 12000; do
        submit_run 4.2/cnn-$size $sfcnn $plain data.train_size=$size
        for layer in mean monomials global_sum local_sum mlp attention; do
            submit_run 4.2/$layer-$size $sfcnn model.integration=$layer data.train_size=$size
        done
    done
    for size in 100 500 1000 5000 12000; do
        submit_run 5.2/cnn-$size scaled-mnist-full $plain data.train_size=$size
        for layer in mean monomials local_sum; do
            submit_run 5.2/$layer-$size scaled-mnist-full model.integration=$layer data.train_size=$size
        done
    done
}

submit_rotation_table() { # TABLE DATASET FIELDS EPOCH_SAMPLES SIZE...: chapter 4's networks, which have no flips
    local size layer data
    for size in "${@:5}"; do
        data="data.train_size=$size data.epoch_samples=$4"
        submit_run $1/plain-$size $2 $data
        for layer in mean monomials global_sum local_sum; do
            submit_run $1/$layer-$size $2-e2 $data model.symmetry=rotations model.stage_angles=[] model.fields=$3 \
                model.integration=$layer model.selection.pool=50 model.selection.keep=10 \
                train.optimiser=adamw train.learning_rate=0.0005
        done
    done
}

print_reduced_fields() { # CONFIG STREAMS: the widths that give 1/STREAMS of the parameters
    grep -oh 'fields: \[[^]]*' "$configs/${1%-scale}.yaml" | tr -cs 0-9 ' ' |
        awk -v n="$2" '{ for (i = 1; i <= NF; i++) printf "%d,", $i / sqrt(n) + 0.999 }'
}

submit_photos() {
    submit_rotation_table 4.3 svhn [7,28,55,111] 71000 1000 5000 10000 50000 71000
    submit_rotation_table 4.4 cifar10 [7,69,139,277] 48000 100 1000 10000 48000
    submit_rotation_table 4.5 stl10 [14,55,111,222] 4800 4800
    local config streams
    for config in {svhn,cifar10,stl10}{,-e2,-scale}; do
        submit_run 5.3/$config $config
        [[ $config != *-* ]] || submit_run 5.3/$config-mean $config model.integration=mean
        for streams in 2 3; do
            submit_run 5.3/$config-of-$streams $config "model.fields=[$(print_reduced_fields $config $streams)]"
        done
    done
    submit_run 5.4.4/distorted stl10 data.distort=true
    submit_run 5.4.4/end-to-end stl10-end-to-end
}

submit_head() { # NAME DATASET HEAD STREAM...: the streams are the first seeds of Table 5.3
    local streams=("${@:4}") epochs=100 decay=0.0001
    streams=("${streams[@]/#/runs/thesis/5.3/}")
    [[ $2 != svhn ]] || epochs=40
    [[ $2 != cifar10 ]] || epochs=50 decay=0.001
    submit_run $1 $2 head=$3 "streams=[$(printf '%s/seed-0,' "${streams[@]}")]" train.epochs=$epochs \
        train.batch_size=128 train.learning_rate=0.01 train.weight_decay=$decay
}

submit_heads() {
    local dataset e2 scale head
    for dataset in svhn cifar10 stl10; do
        submit_head 5.3/$dataset-dual $dataset map $dataset-{e2,scale}
        submit_head 5.3/$dataset-triple $dataset map $dataset{-e2,-scale,}
        submit_head 5.3/$dataset-dual-narrow $dataset map $dataset-{e2,scale}-of-2
        submit_head 5.3/$dataset-triple-narrow $dataset map $dataset{-e2,-scale,}-of-3
    done
    for e2 in e2 e2-mean; do
        for scale in scale scale-mean; do submit_head 5.4/$e2-$scale stl10 map stl10{-$e2,-$scale,}; done
    done
    for head in concatenate map_all; do submit_head 5.5/$head stl10 $head stl10{-e2,-scale,}; done
    submit_head 5.5/map-scale stl10 map stl10{-scale,-e2,}
    submit_head 5.5/map-plain stl10 map stl10{,-e2,-scale}
    submit_run 5.4.4/three-plain stl10 "streams=[$(printf 'runs/thesis/5.3/stl10/seed-%s,' 0 1 2)]" train.epochs=100
}

"submit_${1:?Specify digits, photos or heads.}"
