// Which bodies this processor can run.
#pragma once

#include <string>
#include <vector>

#include "body.h"

namespace ptq {

// Best first; the portable body is always last.
const std::vector<const Body*>& usable_bodies();

// Throws std::invalid_argument unless the body is usable here.
const Body& find_body(const std::string& name);

}  // namespace ptq
