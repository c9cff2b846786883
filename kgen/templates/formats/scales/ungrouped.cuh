// Nothing changes along K, so the whole accumulator is scaled once.
struct Group {};
DEVICE Group fetch_group(const Weights&, int, int) { return {}; }
DEVICE float group_scale(const Weights&, Group, int) { return 1.f; }
DEVICE u32 scale_operand(u32 operand, Group) { return operand; }
