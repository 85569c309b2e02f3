#if defined(__GNUC__) && !defined(PTQ_SCALAR_LANES)
#include "lanes/generic.h"
#else
#include "lanes/scalar.h"
#endif

#include "loops.h"
#include "probe.h"
#include "rows_loops.h"
#include "sweep_loops.h"
#include "vector_loops.h"

const ptq::Body ptq::kPortableBody = {"portable", sum_segments, sweep_rows, search_vectors, probe, &kRowLoops};
