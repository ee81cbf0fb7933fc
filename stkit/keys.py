"""Where things live in an AnnData."""

UNS = "stkit"

# obs: about a slice, repeated on its spots so that subsetting keeps it right
SLICE = "slice"
SPECIMEN = "specimen"
DONOR = "donor"
CONDITION = "condition"
PANEL = "panel"  # the slice's column of varm["measured"]
UM_PER_UNIT = "um_per_unit"  # NaN where unknown
SLICE_Z = "slice_z"  # micrometres; NaN where unknown
STACK = "stack"  # the slice whose frame this one was moved into

# obs: about a spot
LABEL = "label"
CONFIDENCE = "alignment_confidence"
MATCHED = "alignment_matched"
DOMAIN = "domain"
DOMAIN_CONFIDENCE = "domain_confidence"
EDITED = "domain_edited"  # the domains after people's edits
NOVELTY = "novelty"
CENTER_CLUSTER = "center_cluster"

# obsm
SPATIAL = "spatial"
ALIGNED = "spatial_aligned"
RIGID = "spatial_rigid"
SPATIAL_3D = "spatial_3d"
EMBEDDING = "X_tacos"
UMAP = "X_umap"
DECODER_CODE = "X_decoder"
NMF = "X_nmf"
IMAGE = "X_image"

# varm: genes × panels, only where slices measured different genes
MEASURED = "measured"

# obsp, and the entry of uns["stkit"] that describes it
ALIGNMENT = "alignment"
