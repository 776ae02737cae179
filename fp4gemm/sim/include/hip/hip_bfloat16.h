// HIP's older name for bf16, as clang's own type.
#pragma once

typedef __bf16 hip_bfloat16;
