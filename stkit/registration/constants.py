"""The numbers that can change a registration, each with its source.

"Fitted" ones were chosen on the real tissues of the benchmarks, and "measured" ones read off them. A "budget" bounds
work: more of it changes little.
"""

# fmt: off
# Features
N_FEATURES = 16  # fitted: 8 align worse, and 20 no better
MAX_SITES = 6_000  # budget: above a Visium section, so that only larger slices are pooled
POOLS = 300  # budget: groups of sites, for components, coarse fits and samples
POOL_SITES = 5  # fitted: the fewest in such a group, for components
PSEUDO_DEPTH = 0.1  # fitted: share of the median total that is added to each, so that shallow spots stay quiet
DEPTH = 0.3  # fitted: counts are scaled to this share of their median total, so the log compresses only large ones
SHRINKAGE = 0.5  # fitted: share of the mean variance that is added to each, so that noise is not whitened up
RIDGE = 1e-3  # numerical: the same, where it only keeps an empty direction from dividing by zero
STRAY = 0.98  # judgement: spots thrice as far from the middle as this quantile are not on the tissue
OUTER = 0.618  # judgement: share of the radius beyond which a spot may set an axis; not round, so grids give no ties
PIECE_SAMPLE = 30_000  # budget: spots among which gaps are looked for
PIECE_NEIGHBOURS = 16  # geometry: two rings of an array, so that one missing row does not cut a tissue
SMALLEST_PIECE = 0.05  # judgement: as a share of the largest; smaller ones move with their nearest
FRONT = 0.15  # judgement: links across a gap, for each spot along it, that make it a sparse layer and not a cut

# Images
PIXELS_PER_SPOT = 8  # budget: along one side; finer detail is averaged before it is smoothed
DARKEST = 0.02  # judgement: added to the transmitted light, so that a black pixel has a finite density
SURROUNDINGS = 40  # fitted: spots against whose mean a spot's hue is taken

# Fields
KERNEL_ON_GRID = 0.75  # geometry: the narrowest Gaussian, in pitches, that leaves no holes in an array
KERNEL_SCATTERED = 1.2  # geometry: the same for randomly scattered cells
INTERPOLATION = 0.6  # fitted: the width, in pitches, of the Gaussian that spreads values from pools to points
CELL = 0.75  # budget: a raster cell's side, in kernel widths
MAX_CELLS = 400  # budget: raster cells along one side
NEIGHBOURS = 6  # geometry: the mean number of a point's Delaunay neighbours

# Search
REGIONS = 256  # budget: regions that vote, so a shared pattern must show at a sixteenth of the width
ANGLES = 48  # geometry: one step moves the rim by about one region
SURROGATES = 14  # budget: with the real slice and the vote count, they fill 16 vector lanes
BACKGROUND = 3.5  # fitted: in regions; broader trends are removed, and with them any batch offset
EMPTY_VOTES = 0.4  # fitted: as a share of the smaller slice, so that a small overlap cannot win by luck
N_POSES = 8  # budget: distinct poses to refine
SCALE_STEP = 1.2  # fitted: between searched scales; refinement covers the gaps
SCALE_STEPS = 3  # judgement: each way from equal area, which covers a piece of a third of the tissue
OTHER_UNITS = 10  # judgement: at this ratio of widths, the given scale is not even searched

# Priors
AS_MOUNTED = 4.0  # judgement: odds against a section face down, and against one mounted at a random angle
UPRIGHT = 5.0  # measured: degrees between sections mounted the same way up, in the heart and HER2 series
EXACT = 5e-3  # judgement: relative error of a scale that is equal by design
SIMILAR = 0.1  # judgement: relative difference of neighbouring sections' areas, and of their cells' spacings
DIRECTIONS = 180  # budget: in which an outline is measured
SAME_SPACING = 0.02  # measured: HER2's jittered arrays differ in spacing by less
SAME_OUTLINE = 0.015  # fitted: relative gap between two outlines that were drawn alike, as BaristaSeq's were
OUTLINE_ODDS = 200  # fitted: for a pose at which they coincide
STIFFNESS = 2000.0  # fitted: of a warp; half of it aligns the labelled series about as well

# Refinement
STEPS = 3  # budget: Gauss–Newton steps on the sites, and rounds of reweighting; coarse fits take twice as many
WARP_STEPS = 6  # budget: at each stage of a warp that is scored; the final warp takes twice as many
OVERSTEP = 1.3  # fitted: noise in the slopes inflates the curvature, which makes plain steps too short
TOLERANCE = 0.02  # budget: a step of this share of the kernel's width ends a fit
EMPHASIS = 1.5  # fitted: a direction of feature space is weighted by this power of the slices' correlation in it
DIFFERENCE_SHRINKAGE = 0.02  # fitted: as SHRINKAGE, for the difference between two slices
ANNEALING = 3  # fitted: times as stiff is the first, coarse fit of a warp
SQUARES = 256  # fitted: of the chequerboard on which a warp is fitted and scored in turn
LANDMARK_SHARE = 0.2  # judgement: of all the expression's pull
NODES = 20  # budget: of a warp's lattice, along one side
FINEST = 12  # budget: half-waves across the lattice in a warp's finest mode
SPECTRUM = -1.25  # fitted: the power with which a mode's amplitude falls in the Matérn prior
STEEPEST = 0.85  # geometry: under 1, a displacement cannot fold, and iteration inverts it

# Score and verdict
PATCHES = 64  # judgement: parts of a slice that are taken as independent
PATCH_SITES = 8  # judgement: the fewest in a patch
EMPTY_ROWS = 4  # judgement: imagined sites without correlation, so that a small overlap cannot score by luck
POOLING = 4  # convention: sites in each pool of a pyramid, which halves the resolution
IMPORTANCE = 0.25  # fitted: a feature counts by this power of its variance, as weak ones hold an array's artefacts
HIGHEST = 0.98  # numerical: the highest correlation, which keeps the gain of exact copies finite
MODEL_ERROR = 0.02  # measured: pooling alone moves a gain by this share between equal poses
ANOTHER_ANSWER = 0.12  # definition: poses that differ by this share of the tissue's width are different answers
SIGNIFICANCE = 0.01  # convention: for the surrogates' tail probability
LEAD = 2.33  # convention: standard errors, for the same level on one side
ALIKE = 0.5  # measured: neighbours' regions correlate from 0.6 up, and other patients' mostly under 0.45
NEARBY_WEIGHT = 2.5  # fitted: of expression against the prior within one answer, for each unit of squared evidence
DETAIL = 0.65  # measured: nats a spot; nearly all neighbours share more, and nearly all other parts of one organ less
MAX_STRAIN = 0.15  # measured: share of the radius; neighbours need up to 0.1, and more only in a fly embryo

# Plan
REACH = 1.25  # geometry: kernel widths within which the other slice must have a spot; just under an array's step
BLUR = 0.25  # judgement: in kernel widths, how far the first plan spreads a spot
DISTRUST = 4  # judgement: the power of the robust weights at which a lesion stops passing for usual disagreement
LEAST_EMPHASIS = 0.25  # judgement: of a direction in which the slices do not correlate, so that a lesion still shows
OUTLIER = 3.0  # judgement: times the usual difference between two contexts, beyond which places are not alike
SLIGHT = 0.08  # fitted: a difference under this share of unrelated places' is always alike
CONTEXT_WEIGHT = 0.1  # fitted: of the distance between contexts, beside the expression cost
POSITION_WEIGHT = 0.3  # fitted: of the distance between registered positions, in pitches
FIXES_POSE = 0.2  # judgement: the least overlap from which a plan can fix a rigid pose
FINE_ARRAY = 50_000  # judgement: bins, above which an array's are too shallow to be matched one by one

# Series
GOOD_VOTES = 5  # judgement: a good link outvotes the doubtful or refused ones around it, which have one each
BY_HAND = 100  # judgement: the votes and weight of a link with landmarks, which nothing outvotes
FAR_LINK = 0.3  # fitted: the precision of a link across sections, beside a consecutive one's
KEY_STRIDE = 24  # budget: sections between key sections
KEY_GAP = 4  # budget: a key section nearer than this adds nothing to the chain, nor more warps in a row
OUT_OF_ORDER = 1.2  # measured: simulated series in order stay under this ratio of information
