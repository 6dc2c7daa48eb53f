# A small variant of top-reln-plus.
base: top-reln-plus
model:
  width: 32
  blocks: 3
  heads: 2
