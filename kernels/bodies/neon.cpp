#include "body.h"

#ifdef PTQ_ARM64
#include "lanes/neon.h"

#include "loops.h"
#include "probe.h"
#include "rows_loops.h"
#include "sweep_loops.h"
#include "vector_loops.h"

const ptq::Body ptq::kNeonBody = {"neon", sum_segments, sweep_rows, search_vectors, probe, &kRowLoops};
#endif
