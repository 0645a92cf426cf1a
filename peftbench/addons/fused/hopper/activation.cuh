// The formula of activation.py, without its limit and its shift. The build defines SLOPE and CUBIC.

struct Activated {
    float value, by_gate, by_up;
};

INLINE Activated activate(float gate, float up) {
    constexpr float slope = SLOPE, cubic = CUBIC;
    float inner = cubic ? gate * (slope + cubic * gate * gate) : gate * slope;
    float steepness = cubic ? slope + 3 * cubic * gate * gate : slope;
    float sigmoid = __fdividef(1, 1 + __expf(-inner));
    float by_up = gate * sigmoid;
    return {by_up * up, up * (sigmoid + by_up * (1 - sigmoid) * steepness), by_up};
}
