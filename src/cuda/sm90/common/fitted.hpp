// Marks a cost model's table of constants, which `python -m tools.fit_planner fit` rewrites.
//
// A table is a struct of nothing but lines `double name = value;`, with no value below 0, followed
// by `NG_FITTED Name kName{};`. The tool builds the planners with tables that it can find by name
// and change.
#pragma once

#ifdef NG_FITTING
#define NG_FITTED extern "C" inline
#else
#define NG_FITTED inline constexpr
#endif
