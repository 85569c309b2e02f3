#include "body.h"

#ifdef PTQ_X86_64
#include "lanes/avx512.h"

#include "loops.h"
#include "probe.h"
#include "rows_loops.h"
#include "sweep_loops.h"
#include "vector_loops.h"

const ptq::Body ptq::kAvx512Body = {"avx512", sum_segments, sweep_rows, search_vectors, probe, &kRowLoops};
#endif
