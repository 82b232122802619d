; Running a program: an entry that borrows one arena and calls kernels in order. codegen/programs.py writes it.

; Its context goes on with @step, @make_room, and where a step notes the time, if anywhere.
%program.context = type { %context, ptr, ptr, ptr }

; `stamps`, unless null, gets the nanoseconds at the start and after each step.
define i32 @tw_run_program(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %stamps) {
  %context = alloca %program.context
  %loan = getelementptr %context, ptr %context, i64 0, i32 3
  %step.at = getelementptr %program.context, ptr %context, i64 0, i32 1
  %room.at = getelementptr %program.context, ptr %context, i64 0, i32 2
  %stamps.at = getelementptr %program.context, ptr %context, i64 0, i32 3
  store ptr @reserve, ptr %context
  store ptr null, ptr %loan
  store ptr @step, ptr %step.at
  store ptr @make_room, ptr %room.at
  store ptr %stamps, ptr %stamps.at
  %shared = icmp sgt i64 %threads, 1
  %count = zext i1 %shared to i64
  call void @tw_keep_awake(i64 %count)
  call void @stamp(ptr %context)
  %status = call i32 %entry(ptr %buffers, ptr %sizes, ptr %context)
  %undone = sub i64 0, %count
  call void @tw_keep_awake(i64 %undone)
  call void @return_scratch(ptr %loan)
  ret i32 %status
}

; With 1, workers stop sleeping between kernels; with -1 that is undone.
define void @tw_keep_awake(i64 %count) {
  atomicrmw add ptr @programs_running, i64 %count monotonic
  ret void
}

define internal i32 @step(ptr %context, ptr %kernel, ptr %buffers, ptr %sizes) {
  %status = call i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes)
  call void @stamp(ptr %context)
  ret i32 %status
}

define internal void @stamp(ptr %context) {
  %stamps.at = getelementptr %program.context, ptr %context, i64 0, i32 3
  %stamp.at = load ptr, ptr %stamps.at
  %unwanted = icmp eq ptr %stamp.at, null
  br i1 %unwanted, label %done, label %note
note:
  %now = call i64 @nanoseconds()
  store i64 %now, ptr %stamp.at
  %next = getelementptr i64, ptr %stamp.at, i64 1
  store ptr %next, ptr %stamps.at
  br label %done
done:
  ret void
}

; Gives the block of state in `slot`, with room for `bytes` and with its first `kept` bytes as they were; or null.
; A state starts as zeros. A block has room to grow fourfold, which takes no memory until it is used, and its
; capacity stands 64 bytes before it.
define internal ptr @make_room(ptr %slot, i64 %bytes, i64 %kept) {
entry:
  %start.at = alloca ptr
  %old = load ptr, ptr %slot
  %old.start = getelementptr i8, ptr %old, i64 -64
  %fresh = icmp eq ptr %old, null
  br i1 %fresh, label %grow, label %measure
measure:
  %capacity = load i64, ptr %old.start
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %stay, label %grow
stay:
  ret ptr %old
grow:
  %needed = call i64 @llvm.smax.i64(i64 %bytes, i64 %kept)
  %ample = shl i64 %needed, 2
  %size = add i64 %ample, 64
  %error = call i32 @posix_memalign(ptr %start.at, i64 64, i64 %size)
  %granted = icmp eq i32 %error, 0
  br i1 %granted, label %allocated, label %failed
allocated:
  %start = load ptr, ptr %start.at
  %new = getelementptr i8, ptr %start, i64 64
  store i64 %ample, ptr %start
  store ptr %new, ptr %slot
  br i1 %fresh, label %clear, label %move
clear:
  call void @llvm.memset.p0.i64(ptr %new, i8 0, i64 %kept, i1 false)
  ret ptr %new
move:
  call void @llvm.memcpy.p0.p0.i64(ptr %new, ptr %old, i64 %kept, i1 false)
  call void @free(ptr %old.start)
  ret ptr %new
failed:
  ret ptr null
}

; Frees the blocks in `count` slots, of which there is at least one.
define void @tw_drop_state(ptr %slots, i64 %count) {
entry:
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %step ]
  %slot = getelementptr ptr, ptr %slots, i64 %index
  %block = load ptr, ptr %slot
  %empty = icmp eq ptr %block, null
  br i1 %empty, label %step, label %drop
drop:
  %start = getelementptr i8, ptr %block, i64 -64
  call void @free(ptr %start)
  store ptr null, ptr %slot
  br label %step
step:
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %next, label %done
done:
  ret void
}
