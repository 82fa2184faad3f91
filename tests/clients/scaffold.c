/* The operators that the scaffold's test adds to a copy of the workspace. */
#include "client.h"

int main(void) {
    float x[] = {1, -2}, out[2], cache[3];
    aclTensor* input = f32(x, "2");
    aclnnOwTimesOptions times = aclnnOwTimesDefaults();
    times.factor = 3;
    OK(aclnnOwTimesGetWorkspaceSize(input, &times, input, PLANNED));
    OK(run(aclnnOwTimes));
    EXPECT(x, 3, -6);

    const int64_t ints[] = {2, -1};
    const aclTensor* member = aclCreateTensor(ints, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, x);
    const aclTensor* members[] = {member, member};
    aclTensorList* parts = aclCreateTensorList(members, 2);
    aclIntArray* axes = aclCreateIntArray(ints, 2);
    aclnnOwEveryKindOptions options = aclnnOwEveryKindDefaults();
#define PLAN(echo, updated, side) \
    aclnnOwEveryKindGetWorkspaceSize(input, echo, 0.5, updated, parts, -4, axes, side, &options, f32(out, "2"), PLANNED)
    FAILS(PLAN(true, f32(cache, "3"), "Right"), 161002, "0.5 f32[3] [f32[2], f32[2]] -4 [2, -1] Right [7, 8] None None");
    const owFlag no = false;
    options.sizes = axes;
    options.maybe = &no;
    FAILS(PLAN(true, f32(cache, "3"), "left"), 161002, "Left [2, -1] Some(false) None");
    FAILS(PLAN(false, f32(cache, "3"), NULL), 161001, "every_kind: side: ");
    OK(PLAN(false, input, "left"));
    FAILS(run(aclnnOwEveryKind), 161002, "cache: expected memory of its own");
    OK(PLAN(false, f32(cache, "3"), "left"));
    OK(aclDestroyTensorList(parts) | aclDestroyIntArray(axes));
    OK(run(aclnnOwEveryKind));
    EXPECT(out, 1.5, -3);
    return finish();
}
