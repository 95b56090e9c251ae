// The tiles of kernels/include/matrix.h, put together from a device's smaller M x N x K ones where
// it has none that is square. Each side of a piece is TILE or half of it, so a tile has up to four;
// they are numbered row by row. (glslang cannot copy an array whose length is specialised.)

const int PIECE_M = PIECE / 10000, PIECE_N = PIECE / 100 % 100, PIECE_K = PIECE % 100;

#define PieceA coopmat<Operand, gl_ScopeSubgroup, PIECE_M, PIECE_K, gl_MatrixUseA>
#define PieceB coopmat<Operand, gl_ScopeSubgroup, PIECE_K, PIECE_N, gl_MatrixUseB>
#define PieceC coopmat<float, gl_ScopeSubgroup, PIECE_M, PIECE_N, gl_MatrixUseAccumulator>
struct MatrixA { PieceA piece[4]; };
struct MatrixB { PieceB piece[4]; };
struct MatrixC { PieceC piece[4]; };

#define A_SHARE (PIECE_M * PIECE_K / SUBGROUP)
#define C_SHARE (PIECE_M * PIECE_N / SUBGROUP)
#define ELEMENT(c, e) (c).piece[(e) / C_SHARE][(e) % C_SHARE]
#define OPERAND_ELEMENT(a, e) (a).piece[(e) / A_SHARE][(e) % A_SHARE]
#define SPREAD_EVENLY(c) ((c).piece[0].length() == C_SHARE)
#define OPERAND_SPREAD_EVENLY(a) ((a).piece[0].length() == A_SHARE)

MatrixC matrix_fill(float x) {
    MatrixC c;
    EACH(n, 4) c.piece[n] = PieceC(x);
    return c;
}

MatrixA matrix_a_zero() {
    MatrixA a;
    EACH(n, 4) a.piece[n] = PieceA(Operand(0.0));
    return a;
}

MatrixB matrix_b_zero() {
    MatrixB b;
    EACH(n, 4) b.piece[n] = PieceB(Operand(0.0));
    return b;
}

MatrixC matrix_mad(MatrixA a, MatrixB b, MatrixC c) {
    EACH(k, TILE / PIECE_K) EACH(m, TILE / PIECE_M) EACH(n, TILE / PIECE_N) {
        const int at = m * (TILE / PIECE_N) + n;
        c.piece[at] = coopMatMulAdd(a.piece[m * (TILE / PIECE_K) + k], b.piece[k * (TILE / PIECE_N) + n], c.piece[at]);
    }
    return c;
}

#define LOAD_PIECES(x, array, at, stride, rows, columns)                                            \
    { EACH(i_, TILE / rows) EACH(j_, TILE / columns)                                                \
        coopMatLoad((x).piece[i_ * (TILE / columns) + j_], array, (at) + i_ * rows * (stride) + j_, \
                    stride, gl_CooperativeMatrixLayoutRowMajor); }
#define LOAD_PIECES_T(x, array, at, stride, rows, columns)                                             \
    { EACH(i_, TILE / rows) EACH(j_, TILE / columns)                                                   \
        coopMatLoad((x).piece[i_ * (TILE / columns) + j_], array, (at) + j_ * columns * (stride) + i_, \
                    stride, gl_CooperativeMatrixLayoutColumnMajor); }
#define LOAD_A(a, array, at, stride) LOAD_PIECES(a, array, at, stride, PIECE_M, PIECE_K)
#define LOAD_B(b, array, at, stride) LOAD_PIECES(b, array, at, stride, PIECE_K, PIECE_N)
#define LOAD_B_T(b, array, at, stride) LOAD_PIECES_T(b, array, at, stride, PIECE_K, PIECE_N)
