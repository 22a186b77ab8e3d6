// Each phrase in Chinese.
export default {
  // Signing in, and the frame
  "Sign in": "登录", "Sign out": "退出", "Access token": "访问令牌",
  "Ask whoever runs this service. The first token is in .tightrein/token, or in TIGHTREIN_TOKEN.":
    "请向服务管理员索取。初始令牌在 .tightrein/token 文件或环境变量 TIGHTREIN_TOKEN 中。",
  "This token is unknown or was revoked.": "令牌无效或已被吊销。",
  "This token cannot open this page": "当前令牌无权访问此页面",
  "Sign in with one that has the role {0}.": "请使用具有 {0} 角色的令牌登录。",
  "Runs": "任务", "Inbox": "待办", "Costs": "费用", "Try": "试用", "Loading…": "加载中…",
  "Connection lost. Trying again…": "连接已断开，正在重试…", "The service cannot be reached.": "无法连接到服务。",

  // Statuses
  "Queued": "排队中", "Running": "运行中", "Waiting": "等待中", "Done": "已完成", "Handed off": "已转人工",
  "Stopped": "已中止", "Failed": "失败", "Cancelled": "已取消", "Error": "出错", "Not repeated": "未重复执行",
  "Outcome unknown": "结果未知", "Not reached": "未执行", "Approved": "已批准", "Rejected": "已驳回",
  "Confirmed": "已确认", "Retried": "已重试", "Answered": "已回答", "Price unknown": "价格未知",

  // The list of runs
  "Status": "状态", "Any status": "全部状态", "Agent": "智能体", "All agents": "全部智能体", "Scope": "租户",
  "Newest": "最新", "Older": "更早", "Show the latest runs": "显示最新任务", "No runs match": "没有符合条件的任务",
  "No runs yet": "还没有任务", "They appear here as they start.": "任务开始后会自动显示在这里。",

  // A run
  "There is no such run, or this token cannot see it.": "任务不存在，或当前令牌无权查看。",
  "Resume": "继续运行", "Cancel run": "取消任务",
  "Cancel this run? What it has already done stays done.": "确定取消此任务？已经执行的操作不会撤销。",
  "Cost": "费用", "Budget {0}": "预算 {0}", "Steps": "步数", "Tokens": "Token 用量", "Working time": "运行耗时",
  "{0} in, {1} out": "输入 {0}，输出 {1}", "{0} at most": "至多 {0}",
  "Request": "请求", "Conversation": "会话", "Part of {0}": "属于任务 {0}", "Answer": "答复", "How it ended": "结束原因",
  "It reached its limit of steps.": "已达到步数上限。", "It reached its limit of tokens.": "已达到 token 上限。",
  "It reached its limit of cost.": "已达到费用上限。", "It reached its limit of time.": "已达到时间上限。",
  "It was going in circles.": "任务陷入了循环。",
  "Timeline": "执行过程", "Show earlier steps": "显示更早的步骤", "Step {0}": "第 {0} 步", "Wrap-up": "收尾",
  "Housekeeping": "整理上下文", "Answered by a rule": "由规则直接答复", "Question": "提问", "Pause": "暂停",
  "Until {0}": "至 {0}", "Show in full": "查看完整内容", "Its own steps": "子任务步骤", "Open this run": "查看任务",
  "What the model was sent": "发给模型的内容", "Instructions": "指令", "User": "用户", "Model": "模型",
  "Tool result": "工具结果", "Reply": "本次回复", "Rebuilt request, unchecked": "重建的请求（未校验）",
  "Exact request, checked against its recorded digest": "原始请求（已与记录的摘要核对一致）",
  "Context, in tokens": "上下文长度（token）", "Cached": "缓存命中", "Full price": "全价",
  "Path": "执行路径", "Path taken: {0}": "执行路径：{0}", "Start": "开始", "End": "结束", "Yes": "是", "No": "否",

  // The inbox
  "Nothing is waiting for you": "暂无待办", "Clear decided": "清除已处理",
  "Approvals and questions appear here as they come.": "新的审批和提问会自动显示在这里。",
  "Approve {0}?": "是否批准 {0}？", "The customer wrote": "客户原话", "It will run with exactly": "批准后将按以下参数执行",
  "Reason, if you reject": "驳回理由（选填）", "Reject": "驳回", "Approve": "批准",
  "Did {0} go through?": "{0} 是否已经生效？", "It was called with": "调用参数",
  "Check in the other system first. If it did happen, running it again does it twice.":
    "请先到对应系统核实。如果已经生效，重试会导致重复执行。",
  "Its result, if it happened": "如已生效，请填写结果", "No, run it again": "未生效，重试", "Yes, it happened": "已生效",
  "Run it again? Do so only if you are sure that it did not happen.": "确定重试？请务必先确认上一次没有生效。",
  "Your answer": "你的回答", "JSON with {0}": "JSON，包含 {0}", "Send": "发送", "Not sent: {0}": "未发送：{0}",
  "Already decided by {0}": "已由 {0} 处理", "Already decided": "已被处理", "The run was cancelled": "任务已取消",

  // Costs
  "Cost and success": "费用与成功率", "Period": "时间范围", "Today": "今天", "Last 7 days": "近 7 天",
  "Last 30 days": "近 30 天", "Last 90 days": "近 90 天", "No runs in this period": "这段时间没有任务",
  "Spent": "支出", "{0} a run": "平均每次 {0}", "{0} waiting": "{0} 个等待中", "Success rate": "成功率",
  "{0} handed off": "{0} 个转人工", "Median time": "耗时中位数", "95% within {0}": "95% 不超过 {0}", "Saved": "已节省",
  "Left out, since no price is known: {0}": "以下模型价格未知，未计入：{0}",
  "Up to {0} more for calls with no usage report": "另有调用未返回用量，至多再计 {0}",
  "Cost by day": "每日费用", "How runs ended": "每日任务结果", "Agents": "智能体", "Models": "模型", "Tools": "工具",
  "Own cost": "自身费用",
  "Name": "名称", "Calls": "调用次数", "Errors": "出错次数", "Others": "其他", "As of {0}": "数据截至 {0}",
  "Standing budgets": "周期预算", "All runs": "全部任务", "Each scope": "每个租户", "{0} of {1}": "{0} / {1}",
  "Daily": "每日", "Monthly": "每月", "Resets {0}": "{0} 重置",

  // Trying an agent
  "Try an agent": "试用智能体", "New conversation": "新对话", "Write a message": "输入消息",
  "Text, or JSON with {0}": "文本，或包含 {0} 的 JSON", "This waits for a person or a timer.": "正在等待人工处理或定时器。",
  "These are real runs: they cost money, and their tools act.": "这里运行的是真实任务：会产生费用，工具也会实际执行。",
};
