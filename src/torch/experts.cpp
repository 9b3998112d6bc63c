// The grouped product, the expert layer and its routing, of torch.ops.narrowgemm.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using GroupedArgs = ng_fp8_grouped_gemm_args;

const Binding<GroupedArgs, ng_fp8_grouped_gemm, ng_fp8_grouped_gemm_plan> kFp8GroupedGemm(
    "fp8_grouped_gemm", {
                            input("x", &GroupedArgs::x),
                            input("x_scale", &GroupedArgs::x_scale),
                            input("w", &GroupedArgs::w),
                            input("w_scale", &GroupedArgs::w_scale),
                            optional_input("offsets", &GroupedArgs::offsets),
                            optional_input("counts", &GroupedArgs::counts),
                            optional_input("indices", &GroupedArgs::indices),
                            output("out", &GroupedArgs::out),
                            integer("alignment", &GroupedArgs::alignment),
                            flag("zero_gaps", &GroupedArgs::zero_gaps),
                            integer("expected_rows", &GroupedArgs::expected_rows),
                        });

using LayerArgs = ng_fp8_experts_args;

const Binding<LayerArgs, ng_fp8_experts, ng_fp8_experts_plan> kFp8Experts(
    "fp8_experts", {
                       input("x", &LayerArgs::x),
                       input("expert_ids", &LayerArgs::expert_ids),
                       input("expert_weights", &LayerArgs::expert_weights),
                       input("w_gate_up", &LayerArgs::w_gate_up),
                       input("w_gate_up_scale", &LayerArgs::w_gate_up_scale),
                       input("w_down", &LayerArgs::w_down),
                       input("w_down_scale", &LayerArgs::w_down_scale),
                       output("out", &LayerArgs::out),
                       integer("first_expert", &LayerArgs::first_expert),
                       integer("expected_rows", &LayerArgs::expected_rows),
                   });

using RouteArgs = ng_route_args;

const Binding<RouteArgs, ng_route, ng_route_plan> kRoute(
    "route", {
                 input("x", &RouteArgs::x),
                 optional_input("weight", &RouteArgs::weight),
                 optional_input("bias", &RouteArgs::bias),
                 optional_input("selection_bias", &RouteArgs::selection_bias),
                 optional_input("expert_scale", &RouteArgs::expert_scale),
                 optional_input("table", &RouteArgs::table),
                 optional_input("token_ids", &RouteArgs::token_ids),
                 optional_input("padding", &RouteArgs::padding),
                 output("expert_ids", &RouteArgs::expert_ids),
                 output("expert_weights", &RouteArgs::expert_weights),
                 integer("scoring", &RouteArgs::scoring),
                 flag("renormalize", &RouteArgs::renormalize),
                 real("scale", &RouteArgs::scale),
                 integer("groups", &RouteArgs::groups),
                 integer("top_groups", &RouteArgs::top_groups),
                 integer("shared_experts", &RouteArgs::shared_experts),
                 flag("shared_gates", &RouteArgs::shared_gates),
             });

}  // namespace
}  // namespace ng::binding
