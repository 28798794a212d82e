"""Pure TD maths, in RLax's vocabulary: `s_tm1, a_tm1, r_t, discount_t, s_t`.

Losses are per item and unweighted, and take any leading axes. `r_t` and `discount_t` already
hold gamma, so no loss sees it.
"""
