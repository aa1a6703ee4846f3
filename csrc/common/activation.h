#pragma once

namespace fastpatch {

enum class Activation : int { kSilu, kSigmoid, kGelu, kGeluTanh, kRelu };

}  // namespace fastpatch
