# What the runs of the top taggers share. Paths are relative to the directory that remake.sh is given.
task: tagging
data:
  train: [top-taught]
  val: [official/top-val.parquet, top/val]
  classes: [qcd, top]
preprocessing:
  min_pt: 0.05
# The teachers scored the unchanged jets, and a high temperature makes the student match their logits.
augment: {scale: 0.01, lost_tracks: 0.03, splits: 0.03, soft: 50, clean: 0.5}
distil: {teacher: "columns:qcd=p_qcd,top=p_top", share: 0.95, temperature: 6}
train:
  batch_size: 256
  optimiser: muon
  weight_decay: 0.01
  average: 0.995
