#include "body.h"

#ifdef PTQ_ARM64
#include "lanes/neon.h"

#include "loops.h"
#include "probe.h"

const ptq::Body ptq::kNeonBody = {"neon", sum_segments, probe};
#endif
