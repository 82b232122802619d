; Running a program: an entry that borrows one arena and calls kernels in order. codegen/programs.py writes it.

; Its context goes on with the function that makes a step, and where that notes the time, if anywhere.
%program.context = type { %context, ptr, ptr }

; `stamps`, unless null, gets the nanoseconds at the start and after each step.
define i32 @tw_run_program(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %stamps) {
  %context = alloca %program.context
  %loan = getelementptr %context, ptr %context, i64 0, i32 3
  %step.at = getelementptr %program.context, ptr %context, i64 0, i32 1
  %stamps.at = getelementptr %program.context, ptr %context, i64 0, i32 2
  store ptr @reserve, ptr %context
  store ptr null, ptr %loan
  store ptr @step, ptr %step.at
  store ptr %stamps, ptr %stamps.at
  %shared = icmp sgt i64 %threads, 1
  %count = zext i1 %shared to i64
  atomicrmw add ptr @programs_running, i64 %count monotonic
  call void @stamp(ptr %context)
  %status = call i32 %entry(ptr %buffers, ptr %sizes, ptr %context)
  atomicrmw sub ptr @programs_running, i64 %count monotonic
  call void @return_scratch(ptr %loan)
  ret i32 %status
}

define internal i32 @step(ptr %context, ptr %kernel, ptr %buffers, ptr %sizes) {
  %status = call i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes)
  call void @stamp(ptr %context)
  ret i32 %status
}

define internal void @stamp(ptr %context) {
  %stamps.at = getelementptr %program.context, ptr %context, i64 0, i32 2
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
