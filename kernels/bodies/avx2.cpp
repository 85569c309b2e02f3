#include "body.h"

#ifdef PTQ_X86_64
#include "lanes/avx2.h"

#include "loops.h"
#include "probe.h"
#include "rows_loops.h"
#include "sweep_loops.h"
#include "vector_loops.h"

const ptq::Body ptq::kAvx2Body = {"avx2", sum_segments, sweep_rows, search_vectors, probe, &kRowLoops};
#endif
